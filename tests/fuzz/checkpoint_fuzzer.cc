// Checkpoints.
#include "flatgrad/runtime/train/checkpoint.h"
#include "flatgrad/tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { runtime::ReadCheckpoint(FileOf(data, size)); });
  return 0;
}

}  // namespace flatgrad::testing
