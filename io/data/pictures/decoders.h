// What ReadPicture needs of each format. Internal.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "io/data/pictures/picture.h"

namespace flatgrad {

struct StoredPicture {
  Picture picture;     // In colour, or in grey if the file is.
  int64_t height = 0;  // In the file, as is the width.
  int64_t width = 0;
  // So many of the file's pixels along each axis make one of `picture`, but fewer at the far edges.
  int shrink = 1;
  std::string exif;  // A TIFF structure, or nothing.
};

// How many times smaller a picture may come. It is asked before there are pixels.
using ShrinkChooser = absl::FunctionRef<double(const StoredPicture&)>;

StoredPicture DecodeJpeg(absl::string_view bytes, ShrinkChooser most_shrink);
StoredPicture DecodePng(absl::string_view bytes);

// Refuses more than kMaxPicturePixels, before any are allocated.
void CheckPictureSize(int64_t height, int64_t width);

}  // namespace flatgrad
