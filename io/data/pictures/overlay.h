// Draws maps of weights over their pictures. Internal; it may refuse (refusal.h).
#pragma once

#include <optional>
#include <string>

#include "graph/tensor.h"

namespace flatgrad {

inline constexpr int64_t kMaxOverlays = 256;

// The axis of the channels in an array of pictures, [pictures, ...]: 1 or 3, or -1 if it has only
// rows and columns. Nothing for an array that holds no pictures.
std::optional<int> ChannelAxisOf(IntSpan shape);

// A PNG file with each of `pictures` in grey, side by side, and coloured where its map is largest.
// `maps` are like those pictures, or [pictures, rows, columns] at any size.
std::string OverlaysAsPng(const Tensor& pictures, const Tensor& maps);

}  // namespace flatgrad
