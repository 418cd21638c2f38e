// Reads the attributes that describe a sliding window, for convolution and pooling, and moves
// images between the ops' layout, [batch, channels, ...], and the primitives', [batch, ...,
// channels].
#pragma once

#include <vector>

#include "ops/language/op.h"
#include "ops/primitives/window.h"

namespace flatgrad::ops {

using primitives::Window;
using primitives::WindowAxis;

// strides, pads, dilations and auto_pad, after an op's own attributes.
std::vector<AttrSpec> WithWindowAttrs(std::vector<AttrSpec> own);

// The number of spatial axes; refuses all but 1 to 3.
int SpatialRank(Expr x);
inline IntSpan SpatialShape(Expr x) { return IntSpan(x.shape()).subspan(2); }

// A list of `count` numbers from `least` to 2^31 - 1. One number stands for all, and a list that is
// missing or empty for `fallback`.
Ints WindowList(const Call& call, absl::string_view name, int count, int64_t least,
                int64_t fallback);

struct PaddedWindow {
  Window window;
  Ints end_pads;  // One for each spatial axis.
};

// The window that the attributes slide over x.
PaddedWindow SlideWindow(const Call& call, Expr x, IntSpan kernel, bool ceil_mode);
// The window that slides over the result of a transposed convolution, and whose output is x.
Window TransposedWindow(const Call& call, Expr x, IntSpan kernel);

// For a convolution of operand 0 with operand 1, which is [groups * out_channels, in_channels,
// kernel...]. The first gives all but the window.
primitives::ConvShape CheckWeights(const Call& call);
void CheckChannels(const Call& call, int64_t expected);

// From the attribute "window" of an internal op.
Window DecodeWindow(const Attrs& attrs);

inline Expr ChannelsLast(Expr x) { return MoveAxis(x, 1, -1); }
inline Expr ChannelsFirst(Expr x) { return MoveAxis(x, -1, 1); }

}  // namespace flatgrad::ops
