// JPEG and PNG pictures, through libjpeg-turbo and libpng. Internal; a damaged or oversized picture
// is refused (refusal.h). Any number of threads may decode at once.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "absl/strings/string_view.h"
#include "graph/framing.h"

namespace flatgrad {

struct PictureSize {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 3;  // 1 for grey, or 3 for red, green and blue.

  int64_t levels() const { return height * width * channels; }
};

struct Picture {
  PictureSize size;
  // Row by row, with each pixel's channels together, in as many bits as the file has.
  std::variant<std::vector<uint8_t>, std::vector<uint16_t>> levels;
};

// The first 32 bytes of a file are enough for these two.
bool LooksLikePicture(absl::string_view bytes);
bool HasSixteenBits(absl::string_view bytes);

// The picture upright, as its EXIF orientation says, laid over white if it has alpha, and brought
// to `size` as Pillow would.
Picture ReadPicture(absl::string_view bytes, const PictureSize& size, const Framing& framing = {});

// Its own size, when it is upright.
PictureSize UprightSize(absl::string_view bytes);

// In the proportions of `size`, the least that covers `height` by `width`, rounded down.
PictureSize Covering(const PictureSize& size, int64_t height, int64_t width);

}  // namespace flatgrad
