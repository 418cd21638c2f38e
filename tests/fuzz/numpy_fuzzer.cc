// .npy and .npz files.
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/tests/fuzz/harness.h"

namespace flatgrad::testing {

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const auto all = [](absl::string_view) { return true; };
  Attempt([&] { Exercise(OrRefuse(ReadArrays(FileOf(data, size), all))); });
  return 0;
}

}  // namespace flatgrad::testing
