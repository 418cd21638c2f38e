// A user's library of code, which is loaded while the program runs. Internal.
#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <memory>
#include <string>

#include "io/files/descriptor.h"
#include "io/files/job_files.h"

namespace flatgrad {

// It stays loaded while any copy of the result lives. A bare file name is not searched for: it lies
// in the working folder. Refuses (refusal.h) with the cause; the caller adds the path.
inline std::shared_ptr<void> OpenSharedLibrary(const std::string& path) {
  RequireFileName(path);
  JobFiles::NoteOpened(path);
  const std::string located = std::filesystem::path(".") / path;
  void* library = dlopen(located.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Refuse("cannot load it: ", dlerror());
  return {library, dlclose};
}

// Null if the library does not export it.
inline void* FindSymbol(const std::shared_ptr<void>& library, const char* name) {
  return dlsym(library.get(), name);
}

}  // namespace flatgrad
