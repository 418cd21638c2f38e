// The discrete Fourier transform of rows.
#pragma once

#include <complex>
#include <numbers>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// exp(2 pi i * step / period), exactly so at the quarter turns.
inline std::complex<double> RootOfUnity(int64_t step, int64_t period) {
  constexpr std::complex<double> kQuarters[] = {{1, 0}, {0, 1}, {-1, 0}, {0, -1}};
  if (4 * step % period == 0) return kQuarters[4 * step / period % 4];
  return std::polar(1.0,
                    2 * std::numbers::pi * static_cast<double>(step) / static_cast<double>(period));
}

// x [rows, given, 1 or 2] -> y [rows, kept, parts], where y[k] is the sum of x[j] exp(-2 pi i j k /
// length), with a plus in the exponent for the inverse. The last axis holds a real part, or both.
// Neither `given` nor `kept` is over the length.
struct Fourier {
  int64_t length;
  bool inverse;
  int64_t kept;
  int64_t parts;

  // The length has no other prime factor, and is no longer.
  static constexpr int kPrimes[] = {2, 3, 5, 7};
  static constexpr int64_t kMaxLength = 4096;

  const char* name() const { return "fourier"; }
  Attrs Parameters() const {
    return {{"length", length}, {"inverse", inverse}, {"kept", kept}, {"parts", parts}};
  }
  double Flops(TypeSpan inputs) const {
    return 64 * static_cast<double>(inputs[0].shape[0] * length);
  }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, {inputs[0].shape[0], kept, parts}}};
  }

  void Reference(const Arrays& arrays) const {
    const Shape& x = arrays.input_types[0].shape;
    std::vector<std::complex<double>> roots(length);
    for (int64_t i = 0; i < length; ++i) roots[i] = RootOfUnity(inverse ? i : length - i, length);
    for (int64_t at = 0; at < x[0] * kept; ++at) {
      std::complex<double> sum;
      for (int64_t j = 0, from = at / kept * x[1] * x[2]; j < x[1]; ++j, from += x[2]) {
        sum += std::complex(arrays.Get(0, from), x[2] == 2 ? arrays.Get(0, from + 1) : 0) *
               roots[j * (at % kept) % length];
      }
      arrays.Set(0, at * parts, sum.real());
      if (parts == 2) arrays.Set(0, at * parts + 1, sum.imag());
    }
  }
};

}  // namespace flatgrad::primitives
