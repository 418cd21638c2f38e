// Determinants and their slopes, by Gauss and Jordan's elimination with complete pivoting.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// A float's size as an integer, by which a NaN is the largest.
template <typename T>
using SizeBits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <typename T>
SizeBits<T> SizeBitsOf(T x) {
  return std::bit_cast<SizeBits<T>>(x) & std::numeric_limits<SizeBits<T>>::max();
}

// row -= factor * other. Returns the largest size in the new row.
template <typename T>
SizeBits<T> SubtractMultiple(T* row, T factor, const T* other, int64_t count) {
  SizeBits<T> largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, SizeBitsOf(row[i] -= factor * other[i]));
  }
  return largest;
}

// Matrices [batch, n, n] of float32 or float64 -> their determinants [batch], or else their
// matrices of cofactors. A singular matrix meets its zero pivots last, and the last pivot divides
// nothing.
struct Eliminate {
  bool cofactors;

  const char* name() const { return "eliminate"; }
  Attrs Parameters() const { return {{"cofactors", cofactors}}; }
  double Flops(TypeSpan inputs) const {
    return static_cast<double>(inputs[0].size()) *
           static_cast<double>(256 + 2 * inputs[0].shape[1]);
  }
  Types Infer(TypeSpan inputs) const {
    return {cofactors ? inputs[0] : TensorType{inputs[0].dtype, {inputs[0].shape[0]}}};
  }

  void Reference(const Arrays& arrays) const {
    const TensorType& x = arrays.input_types[0];
    const int64_t n = x.shape[1];
    VisitFloat(x.dtype, [&]<typename T>(T) {
      std::vector<T> work(n * n);
      Ints lines(2 * n);
      for (int64_t i = 0; i < x.shape[0]; ++i) {
        Solve(arrays.input<T>(0) + i * n * n, n, work.data(), lines.data(), SubtractMultiple<T>,
              arrays.output<T>(0) + i * (cofactors ? n * n : 1));
      }
    });
  }

  // One matrix. `a` has room for a copy, and `lines` for where each row and column came from.
  template <typename T, typename Subtract>
  void Solve(const T* x, int64_t n, T* a, int64_t* lines, const Subtract& subtract,
             T* result) const {
    std::copy_n(x, n * n, a);
    std::iota(lines, lines + n, 0);
    std::iota(lines + n, lines + 2 * n, 0);
    const auto size_of = [](T element) { return SizeBitsOf(element); };
    int64_t row = (std::ranges::max_element(a, a + n * n, {}, size_of) - a) / n;
    double product = 1;  // Of the pivots, with the swaps' sign.
    const int64_t last = n - 1;
    for (int64_t k = 0; k < last; ++k) {
      T* const own = a + k * n;
      if (row != k) std::swap_ranges(own, own + n, a + row * n);
      const int64_t column = std::ranges::max_element(own + k, own + n, {}, size_of) - own;
      for (int64_t i = cofactors ? 0 : k; i < n; ++i) std::swap(a[i * n + k], a[i * n + column]);
      std::swap(lines[k], lines[row]);
      std::swap(lines[n + k], lines[n + column]);
      const T pivot = own[k];
      if (pivot == 0) return void(std::fill_n(result, cofactors ? n * n : 1, T{0}));
      product *= (row == k) == (column == k) ? pivot : -pivot;
      SizeBits<T> largest = -1;
      for (int64_t i = cofactors ? 0 : k + 1; i < n; ++i) {
        if (i == k) continue;
        T* const other = a + i * n;
        const T factor = other[k] / pivot;
        const SizeBits<T> size = subtract(other + k + 1, factor, own + k + 1, last - k);
        if (i > k && size > largest) std::tie(largest, row) = std::pair(size, i);
        if (!cofactors) continue;
        subtract(other, factor, own, k);
        other[k] = -factor;
      }
      own[k] = 1;
      for (int64_t j = 0; j < n && cofactors; ++j) own[j] /= pivot;
    }
    const T* const bottom = a + last * n;
    const T corner = bottom[last];
    if (!cofactors) return void(*result = static_cast<T>(product * corner));
    // Without its last row and column, `a` is the inverse of that part of x. So this is the whole
    // inverse, times the last pivot.
    for (int64_t i = 0; i < n; ++i) {
      const T side = i == last ? -1 : a[i * n + last];
      for (int64_t j = 0; j < n; ++j) {
        const T inner = i == last || j == last ? 0 : corner * a[i * n + j];
        result[lines[j] * n + lines[n + i]] =
            static_cast<T>(product * (inner - side * (j == last ? 1 : bottom[j])));
      }
    }
  }
};

}  // namespace flatgrad::primitives
