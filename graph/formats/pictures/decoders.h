// What ReadPicture needs of each format. Internal.
#pragma once

#include <string>

#include "flatgrad/graph/formats/pictures/picture.h"

namespace flatgrad {

struct StoredPicture {
  Picture picture;   // In colour, or in grey if the file is.
  std::string exif;  // A TIFF structure, or nothing.
};

// It may come smaller than it is stored, but with no side under `least_side` for that.
StoredPicture DecodeJpeg(absl::string_view bytes, int64_t least_side);
StoredPicture DecodePng(absl::string_view bytes);

// Refuses more than kMaxPicturePixels, before any are allocated.
void CheckPictureSize(int64_t height, int64_t width);

}  // namespace flatgrad
