// Reads images between their pixels, at positions that are computed and so have gradients.
#pragma once

#include "ops/language/expr.h"

namespace flatgrad::ops {

// The pixels that make up each sample, along a last axis that the samples do not have.
struct Taps {
  Expr indices;  // int64; -1 for a pixel outside the image, which counts as 0.
  Expr weights;
};

// `pixels` are whole numbers along an axis of `size`, or outside it.
Taps TapsAt(Expr pixels, Expr weights, int64_t size);
Taps LinearTaps(Expr positions, int64_t size);
// Every pair of a tap of the earlier axes and one of a further axis. Their samples broadcast.
Taps Crossed(const Taps& earlier, const Taps& further, int64_t further_size);

// The samples [batch, count, channels] of images [batch, pixels, channels], for taps that are
// [batch, count, taps].
Expr Blend(Expr images, const Taps& taps);

}  // namespace flatgrad::ops
