// ONNX models.
#include "flatgrad/graph/formats/onnx/reader.h"
#include "flatgrad/tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(ReadOnnx(FileOf(data, size), /*folder=*/"")); });
  return 0;
}

}  // namespace flatgrad::testing
