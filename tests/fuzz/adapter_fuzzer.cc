// The configuration beside an adapter. Its arrays are safetensors_fuzzer's.
#include "io/models/beside/adapter_files.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const NamedTensors arrays = {
      {"base_model.model.layers.0.q_proj.lora_A.weight", Tensor::Zeros({kFloat32, {2, 3}})},
      {"base_model.model.fc.lora_A.weight", Tensor::Zeros({kFloat32, {}})}};
  Attempt([&] { ParsePeftAdapter(arrays, FileOf(data, size).view); });
  return 0;
}

}  // namespace flatgrad::testing
