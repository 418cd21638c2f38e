// SameDiff graphs, shards and .sdz archives.
#include "flatgrad/graph/formats/samediff/samediff.h"
#include "flatgrad/tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(ReadSameDiff(FileOf(data, size))); });
  return 0;
}

}  // namespace flatgrad::testing
