// The calls of NVIDIA's libraries. Nothing links to those: each is opened when it is first wanted,
// and one that is missing is refused (refusal.h) with what to install. Any thread may use them.
#pragma once

#include <cuda.h>

#include <string>

#include "absl/strings/string_view.h"

namespace flatgrad::cuda {

class SharedLibrary {
 public:
  // `package` names what provides it, for the message.
  SharedLibrary(const std::string& soname, absl::string_view package);
  static SharedLibrary OfToolkit(absl::string_view stem);  // Such as "libnvrtc".

  template <typename Call>
  Call Find(const char* name) const {
    return reinterpret_cast<Call>(Address(name));
  }

 private:
  void* Address(const char* name) const;

  std::string soname_;
  void* handle_ = nullptr;
};

void AddLibraryFolder(std::string folder);

// The first number of the toolkit's version, which its libraries have in their names.
inline constexpr int kToolkit = CUDA_VERSION / 1000;

// A member of a struct whose first is a SharedLibrary named `library`. CUDA's headers rename some
// calls, as cuMemAlloc to cuMemAlloc_v2, so the name is expanded before it becomes text.
#define FLATGRAD_CALL_NAME(name) #name
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a declarator.
#define FLATGRAD_CALL(name) \
  const decltype(&::name) name = library.Find<decltype(&::name)>(FLATGRAD_CALL_NAME(name))

struct DriverCalls {
  SharedLibrary library;
  // NOLINTBEGIN(readability-identifier-naming): the names are NVIDIA's.
  FLATGRAD_CALL(cuInit);
  FLATGRAD_CALL(cuDriverGetVersion);
  FLATGRAD_CALL(cuGetErrorName);
  FLATGRAD_CALL(cuGetErrorString);
  FLATGRAD_CALL(cuDeviceGetCount);
  FLATGRAD_CALL(cuDeviceGet);
  FLATGRAD_CALL(cuDeviceGetName);
  FLATGRAD_CALL(cuDeviceGetAttribute);
  FLATGRAD_CALL(cuDevicePrimaryCtxRetain);
  FLATGRAD_CALL(cuCtxSetCurrent);
  FLATGRAD_CALL(cuCtxGetCurrent);
  FLATGRAD_CALL(cuCtxSynchronize);
  FLATGRAD_CALL(cuMemGetInfo);
  FLATGRAD_CALL(cuMemAlloc);
  FLATGRAD_CALL(cuMemFree);
  FLATGRAD_CALL(cuMemAllocHost);
  FLATGRAD_CALL(cuMemFreeHost);
  FLATGRAD_CALL(cuMemcpyHtoDAsync);
  FLATGRAD_CALL(cuMemcpyDtoHAsync);
  FLATGRAD_CALL(cuMemcpyDtoDAsync);
  FLATGRAD_CALL(cuMemsetD8Async);
  FLATGRAD_CALL(cuStreamCreate);
  FLATGRAD_CALL(cuStreamSynchronize);
  FLATGRAD_CALL(cuStreamWaitEvent);
  FLATGRAD_CALL(cuEventCreate);
  FLATGRAD_CALL(cuEventDestroy);
  FLATGRAD_CALL(cuEventRecord);
  FLATGRAD_CALL(cuEventElapsedTime);
  FLATGRAD_CALL(cuModuleLoadData);
  FLATGRAD_CALL(cuModuleGetFunction);
  FLATGRAD_CALL(cuFuncGetAttribute);
  FLATGRAD_CALL(cuLaunchKernel);
  FLATGRAD_CALL(cuStreamBeginCapture);
  FLATGRAD_CALL(cuStreamEndCapture);
  FLATGRAD_CALL(cuGraphDestroy);
  FLATGRAD_CALL(cuGraphInstantiate);
  FLATGRAD_CALL(cuGraphExecUpdate);
  FLATGRAD_CALL(cuGraphLaunch);
  FLATGRAD_CALL(cuGraphExecDestroy);
  // NOLINTEND(readability-identifier-naming)
};

const DriverCalls& Driver();

// Refuses any status but success. `doing` ends the words "the GPU failed while".
void Must(CUresult status, const char* doing);

}  // namespace flatgrad::cuda
