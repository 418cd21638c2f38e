// PNG and JPEG: our code around the decoders, which turns, converts and resizes.
#include "io/data/pictures/picture.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {

// The file's size chooses the picture's, so that any picture is a seed.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr PictureSize kSizes[] = {{1, 1, 3}, {6, 10, 1}, {70, 9, 3}, {2, 33, 1}, {32, 48, 3}};
  Attempt([&] { ReadPicture(FileOf(data, size).view, kSizes[size % std::size(kSizes)]); });
  return 0;
}

}  // namespace flatgrad::testing
