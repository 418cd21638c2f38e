// How a picture of any size is brought to the size that a model takes: it is resized, and then its
// middle is cut out. Where it is too small for that, it gets a black border.
#pragma once

#include <cstdint>

namespace flatgrad {

// Above any camera's, and within 1 GB when decoded.
inline constexpr int64_t kMaxPicturePixels = 250'000'000;

// Pillow's filters, by Pillow's numbers.
enum class Filter : uint8_t { kNearest, kLanczos, kBilinear, kBicubic, kBox, kHamming };
inline constexpr const char* kFilterNames[] = {"nearest", "lanczos", "bilinear",
                                               "bicubic", "box",     "hamming"};

enum class Resizing : uint8_t {
  kStretch,  // To the height and the width.
  kCover,    // In proportion, to the least size that covers them, rounded down.
  kNone,
};

struct Framing {
  Filter filter = Filter::kBilinear;
  Resizing resizing = Resizing::kStretch;
  int64_t height = 0;  // 0 for the model's own, as for the width.
  int64_t width = 0;
  // Half of an odd margin is rounded to an even number, as by torchvision, and not down.
  bool margin_to_even = false;
};

}  // namespace flatgrad
