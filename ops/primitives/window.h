// The geometry of a window that slides over images, as convolutions and pooling share it. Images
// are dense and channels-last: [batch, depth, height, width, channels].
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/memory.h"
#include "graph/shape.h"

namespace flatgrad::primitives {

// The integers in [begin, end).
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
};

// The i in [0, count) for which first + i * step lies in [0, limit). The step is positive.
inline Interval StepsInside(int64_t first, int64_t step, int64_t count, int64_t limit) {
  const auto steps_to = [&](int64_t bound) {
    const int64_t distance = std::max<int64_t>(bound - first, 0);
    return std::min(count, step == 1 ? distance : DivideRoundingUp(distance, step));
  };
  return {steps_to(0), steps_to(limit)};
}

// Tap k of output o lies on input o * stride + k * dilation - pad, which may not exist.
struct WindowAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;

  int64_t InputAt(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad;
  }
  Interval TapsInside(int64_t position) const {
    return StepsInside(InputAt(position, 0), dilation, kernel, input);
  }
  int64_t reach() const { return (kernel - 1) * dilation + 1; }
};

// Images with fewer than three axes leave the first ones at their defaults.
struct Window {
  static constexpr int kAxes = 3;
  std::array<WindowAxis, kAxes> axes;

  int64_t inputs() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t outputs() const { return axes[0].output * axes[1].output * axes[2].output; }
  int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
};

// Calls visit(tap, input) for the taps of one output pixel that lie inside the image, in order. All
// three count row-major within one image. For plain loops, not for tuned ones.
template <typename Visit>
void ForEachTap(const Window& window, int64_t output, const Visit& visit) {
  const auto& [depth, height, width] = window.axes;
  const int64_t z = output / width.output / height.output;
  const int64_t y = output / width.output % height.output;
  const int64_t x = output % width.output;
  const Interval planes = depth.TapsInside(z);
  const Interval rows = height.TapsInside(y);
  const Interval columns = width.TapsInside(x);
  for (int64_t i = planes.begin; i < planes.end; ++i) {
    for (int64_t j = rows.begin; j < rows.end; ++j) {
      const int64_t line = depth.InputAt(z, i) * height.input + height.InputAt(y, j);
      for (int64_t k = columns.begin; k < columns.end; ++k) {
        visit((i * height.kernel + j) * width.kernel + k, line * width.input + width.InputAt(x, k));
      }
    }
  }
}

// The last `rank` axes of a window, which are those in use.
inline absl::Span<const WindowAxis> AxesInUse(const Window& window, size_t rank) {
  return absl::MakeConstSpan(window.axes).last(rank);
}

// [like's batch, each axis's `side`..., channels], with the rank and dtype of `like`.
inline TensorType ImageType(const TensorType& like, const Window& window, int64_t WindowAxis::*side,
                            int64_t channels) {
  TensorType type = {like.dtype, {like.shape[0]}};
  for (const WindowAxis& axis : AxesInUse(window, like.shape.size() - 2))
    type.shape.push_back(axis.*side);
  type.shape.push_back(channels);
  CheckShape(type.shape);
  return type;
}

// As the attribute "window" of primitives and internal ops.
inline Ints EncodeWindow(const Window& window) {
  Ints code;
  for (const WindowAxis& axis : window.axes) {
    code.insert(code.end(),
                {axis.input, axis.output, axis.kernel, axis.stride, axis.dilation, axis.pad});
  }
  return code;
}

// x is [batch, inputs..., groups * in_channels], y is [batch, outputs..., groups * out_channels]
// and w is [groups * out_channels, in_channels, taps...]. No size is 0.
struct ConvShape {
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  Window window;

  int64_t weights() const { return groups * out_channels * in_channels * window.taps(); }
  // Of any pass, done directly.
  double flops() const {
    return 2 * static_cast<double>(batch * window.outputs()) * static_cast<double>(weights());
  }
};

enum class ConvPass : uint8_t {
  kForward,         // (x, w) -> y
  kInputGradient,   // (dy, w) -> dx
  kWeightGradient,  // (x, dy) -> dw
};

}  // namespace flatgrad::primitives
