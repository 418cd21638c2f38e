// .fg files. Most of its time goes to the ops, their partners and the planner.
#include "io/models/fg/fg.h"
#include "tests/fuzz/harness.h"
#include "tests/fuzz/mutate.h"

namespace flatgrad::testing {

constexpr GraphFormat kFormat = {ReadFg, WriteFg, /*bytewise_percent=*/10};

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  size = MutateFile(kFormat, data, size, max_size, seed);
  RepairFgChecksum({data, size});
  return size;
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size,
                                            uint8_t* result, size_t max_size, unsigned seed) {
  return CrossFiles(kFormat, {first, first_size}, {second, second_size}, {result, max_size}, seed);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(kFormat.read(FileOf(data, size))); });
  return 0;
}

}  // namespace flatgrad::testing
