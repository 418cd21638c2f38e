// The heart of a rotary embedding: each element of a row is mixed with its mate.
#pragma once

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// x, own, other -> x * own + mates of x * other. All have one shape, whose last size is even.
struct MixPairs {
  static constexpr bool kFused = true;
  bool interleaved;  // Mates are neighbours, and otherwise lie half a row apart.
  bool chains;       // x is a gradient, whose zeros stay zeros whatever they meet.

  const char* name() const { return "mix_pairs"; }
  Attrs Parameters() const { return {{"interleaved", interleaved}, {"chains", chains}}; }
  double Flops(TypeSpan inputs) const { return 3 * static_cast<double>(inputs[0].size()); }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    const int64_t half = interleaved ? 1 : arrays.input_types[0].shape.back() / 2;
    const auto times = [&](double x, double by) { return chains ? Chain(x, by) : x * by; };
    for (int64_t i = 0; i < arrays.input_types[0].size(); ++i) {
      const int64_t mate = i / half % 2 == 0 ? i + half : i - half;
      arrays.Set(
          0, i,
          times(arrays.Get(0, i), arrays.Get(1, i)) + times(arrays.Get(0, mate), arrays.Get(2, i)));
    }
  }
};

}  // namespace flatgrad::primitives
