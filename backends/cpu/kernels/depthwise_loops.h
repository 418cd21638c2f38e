// The loops of depthwise convolution, with lanes along the channels.
//
// They take one line of pixels at a time, and read the images where they lie. A strip of the line
// stays in registers while each row of the window slides along it, so a pixel is loaded once for
// all the taps in the row.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/fetching.h"
#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

inline constexpr int kStrip = 8;  // Pixels: with a row's weights, their sums fit in 16 registers.

// Adjacent taps of the window. Tap k of pixel i meets column i * stride + k of the source.
struct TapRow {
  int64_t source;   // Where column 0 would lie, in elements.
  Interval inside;  // The columns that exist. With several taps, all rows have the same.
  int64_t weights;  // Those of tap 0.
};

template <typename T>
struct DepthwiseLine {
  const T* source;
  int64_t column_step;  // This and the other steps count elements.
  const TapRow* rows;
  int64_t row_count;
  int64_t tap_step;
  int64_t pixels;
  int64_t pixel_step;
  int64_t channels;
  Fetching* fetching;  // Each strip of each vector is one of its steps. May be null.
};

template <typename T>
struct DepthwiseLoops {
  int64_t taps;  // In a row.
  int64_t stride;
  // y[i] = the sum over the rows and their taps of source * weights.
  void (*filter)(const DepthwiseLine<T>& line, const T* weights, T* y);
  // dw += the sum over i of source * dy[i].
  void (*correlate)(const DepthwiseLine<T>& line, const T* dy, T* dw);
};

// For the best instruction set of this CPU, and for lines of at least so many channels. Where no
// loops are made for such rows, it gives those for single taps and a stride of 1.
template <typename T>
DepthwiseLoops<T> FindDepthwiseLoops(int64_t taps, int64_t stride, int64_t channels);
template <>
DepthwiseLoops<float> FindDepthwiseLoops(int64_t taps, int64_t stride, int64_t channels);
template <>
DepthwiseLoops<double> FindDepthwiseLoops(int64_t taps, int64_t stride, int64_t channels);

}  // namespace flatgrad::kernels
