// Resizes pictures with Pillow's filters, which widen when they shrink so as to avoid aliasing.
// Internal.
#pragma once

#include "io/data/pictures/picture.h"

namespace flatgrad {

// The places along one axis, of which only a window is computed.
struct Axis {
  int64_t stored = 0;
  double extent = 0;    // What the stored places span, if the last is only part of a pixel.
  int64_t resized = 0;  // The places that this span becomes.
  int64_t first = 0;    // The window among those. What lies outside them is black.
  int64_t count = 0;
  bool reversed = false;  // They are counted from the far end.
};

// One axis after the other, with levels rounded and clipped after each.
Picture Resample(const Picture& picture, const Axis& rows, const Axis& columns, Filter filter,
                 bool rows_first);

}  // namespace flatgrad
