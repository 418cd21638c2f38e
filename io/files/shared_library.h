// Code that is loaded while the program runs. Internal; os.cc defines these.
#pragma once

#include <memory>
#include <string>

namespace flatgrad {

// It stays loaded while any copy of the result lives. A bare file name is not searched for: it lies
// in the working folder. Refuses (refusal.h) with the cause; the caller adds the path.
std::shared_ptr<void> OpenSharedLibrary(const std::string& path);

// Null if the library does not export it.
void* FindSymbol(const std::shared_ptr<void>& library, const char* name);

}  // namespace flatgrad
