// The JSON form of .fg.
#include "flatgrad/graph/formats/fg.h"
#include "flatgrad/tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(ReadFgJson(FileOf(data, size).view)); });
  return 0;
}

}  // namespace flatgrad::testing
