// The steps that pooling is made of, on channels-last images of floats. Padding takes no part in a
// window.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/primitives/primitive.h"
#include "ops/primitives/window.h"

namespace flatgrad::primitives {

// A winner is the pixel of its image that an element of y came from, or -1 for an empty window.
constexpr DType WinnerDType(DType images) { return images == kFloat64 ? kInt64 : kInt32; }

struct Pooling {
  enum Step : uint8_t {
    kMax,   // x -> y, winners. The first maximum wins, or the last NaN. An empty window gives -inf.
    kSum,   // x -> y
    kPick,  // x, winners -> y, which is x at the winners, or 0
    kRoute,   // y, winners -> x, the transpose of kPick
    kSpread,  // y -> x, the transpose of kSum
  };
  Step step;
  Window window;

  bool scatters() const { return step == kRoute || step == kSpread; }
  bool takes_winners() const { return step == kPick || step == kRoute; }

  const char* name() const {
    constexpr const char* kNames[] = {"window_max", "window_sum", "window_pick", "window_route",
                                      "window_spread"};
    return kNames[step];
  }
  Attrs Parameters() const { return {{"window", EncodeWindow(window)}}; }

  Types Infer(TypeSpan inputs) const {
    const TensorType images =
        ImageType(inputs[0], window, scatters() ? &WindowAxis::input : &WindowAxis::output,
                  inputs[0].shape.back());
    if (step != kMax) return {images};
    return {images, {WinnerDType(images.dtype), images.shape}};
  }

  double Flops(TypeSpan inputs) const {
    auto flops =
        static_cast<double>(inputs[0].shape[0] * window.outputs() * inputs[0].shape.back());
    for (const WindowAxis& axis : window.axes) {
      if (!takes_winners()) flops *= static_cast<double>(std::min(axis.kernel, axis.input));
    }
    return flops;
  }

  void Reference(const Arrays& arrays) const {
    VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) { Pool<T>(arrays); });
  }

  template <typename T>
  void Pool(const Arrays& arrays) const {
    const Shape& shape = arrays.input_types[0].shape;
    const int64_t channels = shape.back();
    const T* from = arrays.input<T>(0);
    T* to = arrays.output<T>(0);
    std::fill_n(to, arrays.output_types[0].size(), step == kMax ? -HUGE_VAL : 0);
    for (int64_t y = 0; y < shape[0] * window.outputs() * channels; ++y) {
      const int64_t image = y / channels / window.outputs();
      int64_t winner = takes_winners() ? static_cast<int64_t>(arrays.Get(1, y)) : -1;
      const auto visit = [&](int64_t /*tap*/, int64_t pixel) {
        const int64_t x = (image * window.inputs() + pixel) * channels + y % channels;
        if (step != kMax) {
          to[scatters() ? x : y] += from[scatters() ? y : x];
        } else if (winner < 0 || from[x] > to[y] || std::isnan(from[x])) {
          to[y] = from[x];
          winner = pixel;
        }
      };
      if (!takes_winners()) ForEachTap(window, y / channels % window.outputs(), visit);
      if (takes_winners() && winner >= 0) visit(0, winner);
      if (step == kMax) arrays.Set(1, y, static_cast<double>(winner));
    }
  }
};

}  // namespace flatgrad::primitives
