// The configuration beside an adapter. Its arrays are safetensors_fuzzer's.
#include "io/models/beside/adapter_files.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/json_changes.h"

namespace flatgrad::testing {

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return MutateJson(data, size, most, seed);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size,
                                            uint8_t* result, size_t most, unsigned seed) {
  return CrossJson({first, first_size}, {second, second_size}, {result, most}, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const NamedTensors arrays = {
      {"base_model.model.layers.0.q_proj.lora_A.weight", Tensor::Zeros({kFloat32, {2, 3}})},
      {"base_model.model.fc.lora_A.weight", Tensor::Zeros({kFloat32, {}})}};
  Attempt([&] { ParsePeftAdapter(arrays, FileOf(data, size).view); });
  return 0;
}

}  // namespace flatgrad::testing
