#include "backends/cuda/driver/calls.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/brief_mutex.h"
#include "base/refusal.h"

namespace flatgrad::cuda {
namespace {

// Each ends in a slash, and the empty one stands for the system's own search.
std::vector<std::string> Folders(std::string added = "") {
  static auto& mutex = *new runtime::BriefMutex;
  static auto& known = *new std::vector<std::string>{""};
  const std::lock_guard lock(mutex);
  if (!added.empty()) known.push_back(std::move(added));
  std::vector<std::string> folders = known;
  const char* home = secure_getenv("CUDA_HOME");
  folders.push_back(absl::StrCat(home != nullptr ? home : "/usr/local/cuda", "/lib64/"));
  return folders;
}

}  // namespace

void AddLibraryFolder(std::string folder) { Folders(std::move(folder) + "/"); }

SharedLibrary::SharedLibrary(const std::string& soname, absl::string_view package)
    : soname_(soname) {
  std::string cause;
  for (const std::string& folder : Folders()) {
    handle_ = dlopen((folder + soname).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (cause.empty()) cause = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc's is per thread.
  }
  RefuseWith(absl::StatusCode::kUnavailable,
             absl::StrCat("the GPU cannot be used, since ", soname, " does not load (", cause,
                          "). Install ", package, "."));
}

SharedLibrary SharedLibrary::OfToolkit(absl::string_view stem) {
  return {absl::StrCat(stem, ".so.", kToolkit),
          absl::StrCat("the CUDA ", kToolkit, " toolkit, or for Python flatgrad[cuda]")};
}

void* SharedLibrary::Address(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address != nullptr) return address;
  RefuseWith(absl::StatusCode::kUnavailable,
             absl::StrCat("the GPU cannot be used, since ", soname_, " lacks ", name,
                          ". Install a version of it that is made for CUDA ", kToolkit, "."));
}

const DriverCalls& Driver() {
  static const auto& calls = *new DriverCalls{{"libcuda.so.1", "NVIDIA's driver for Linux"}};
  return calls;
}

void Must(CUresult status, const char* doing) {
  if (status == CUDA_SUCCESS) return;
  const char* name = "an unknown error";
  const char* text = "";
  Driver().cuGetErrorName(status, &name);
  Driver().cuGetErrorString(status, &text);
  RefuseWith(status == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                                : absl::StatusCode::kInternal,
             absl::StrCat("the GPU failed while ", doing, ": ", absl::NullSafeStringView(text),
                          " (", absl::NullSafeStringView(name), ").",
                          status == CUDA_ERROR_NOT_INITIALIZED
                              ? " A process that is forked from one that has used a GPU cannot "
                                "use any. Start it afresh, as Python's \"spawn\" does."
                              : ""));
}

}  // namespace flatgrad::cuda
