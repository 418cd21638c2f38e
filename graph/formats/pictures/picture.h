// JPEG and PNG pictures, through libjpeg-turbo and libpng. Internal; a damaged or oversized picture
// is refused (refusal.h). Any number of threads may decode at once.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/strings/string_view.h"

namespace flatgrad {

// Above any camera's, and within 1 GB when decoded.
inline constexpr int64_t kMaxPicturePixels = 250'000'000;

struct PictureSize {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 3;  // 1 for grey, or 3 for red, green and blue.

  int64_t bytes() const { return height * width * channels; }
};

struct Picture {
  PictureSize size;
  std::vector<uint8_t> pixels;  // Row by row, with each pixel's channels together.
};

bool LooksLikePicture(absl::string_view bytes);

// The picture upright, as its EXIF orientation says, laid over white if it has alpha, and stretched
// to `size` with a bilinear filter that widens to avoid aliasing.
Picture ReadPicture(absl::string_view bytes, const PictureSize& size);

}  // namespace flatgrad
