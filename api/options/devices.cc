#include "api/options/devices.h"

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "graph/trimming.h"

namespace flatgrad::api {

DeviceChoice DeviceChoice::Named(absl::string_view name) {
  if (name == "cpu" || name == "cuda") return {.is_cuda = name == "cuda"};
  absl::string_view digits = name;
  int index = 0;
  Require(absl::ConsumePrefix(&digits, "cuda:") && absl::SimpleAtoi(digits, &index) && index >= 0,
          "--device is ", Quoted(name), ", but must be cpu, cuda, or cuda:N for GPU number N.");
  return {.is_cuda = true, .index = index};
}

const runtime::Backend& BackendFor(const std::optional<DeviceChoice>& choice,
                                   runtime::Precision precision) {
  if (!Keeps(kBFloat16) && precision == runtime::Precision::kBrainFloat)
    RefuseLeftOut("computing in bfloat16", "bfloat16");
  if (!choice || !choice->is_cuda) return runtime::HostBackend(precision);
  if constexpr (!Keeps("cuda")) RefuseLeftOut("the GPU's back end", "cuda");
  return runtime::CudaBackend(choice->index, precision);
}

}  // namespace flatgrad::api
