// A number with its derivatives, so that a series which is written once also gives its slopes.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "ops/primitives/special.h"

namespace flatgrad::primitives {

// Each of up to kMaxOrder small steps has a square of 0. Part i multiplies the steps whose bits are
// set in i, so the last part is the derivative along all of them.
struct Jet {
  using Derivatives = std::array<double, Special::kMaxOrder + 1>;

  Jet(double value = 0) : parts{value} {}

  // f(this), from f's derivatives at the value.
  Jet Through(const Derivatives& f) const {
    Jet step = *this;
    step.parts[0] = 0;
    Jet sum = f[order()];
    for (int k = order(); k > 0; --k) sum = f[k - 1] + sum * step * (1.0 / k);
    return sum;
  }
  int order() const { return std::countr_zero(size); }

  friend Jet operator+(Jet x, const Jet& y) {
    x.size = std::max(x.size, y.size);
    for (unsigned i = 0; i < y.size; ++i) x.parts[i] += y.parts[i];
    return x;
  }
  friend Jet operator-(const Jet& x, const Jet& y) { return x + y * -1; }
  friend Jet operator*(const Jet& x, const Jet& y) {
    Jet product;
    product.size = std::max(x.size, y.size);
    for (unsigned i = 0; i < x.size; ++i) {
      for (unsigned j = 0; j < y.size; ++j) {
        if ((i & j) == 0) product.parts[i | j] += x.parts[i] * y.parts[j];
      }
    }
    return product;
  }
  friend Jet operator/(const Jet& x, const Jet& y) {
    const double inverse = 1 / y.parts[0];
    return x * (y * inverse).Through({1, -1, 2, -6, 24}) * inverse;
  }

  unsigned size = 1;
  std::array<double, 1 << Special::kMaxOrder> parts;
};

inline double ValueOf(double x) { return x; }
inline double ValueOf(const Jet& x) { return x.parts[0]; }

// That of the largest part.
inline double Magnitude(double x) { return std::abs(x); }
inline double Magnitude(const Jet& x) {
  return std::abs(std::ranges::max(x.parts, {}, [](double part) { return std::abs(part); }));
}

}  // namespace flatgrad::primitives
