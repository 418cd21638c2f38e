// The BLAS beneath LAPACK's factorisations. Nearly all of its time goes into two loops, which a
// back end may replace. Nothing here allocates.
#pragma once

#include <cstdint>

#include "base/innermost.h"

namespace flatgrad::primitives {

// A matrix whose element (i, j) is data[i * row_step + j * column_step]. One of the steps is 1.
template <typename T>
struct Block {
  T& operator()(int64_t row, int64_t column) const {
    return data[row * row_step + column * column_step];
  }
  Block Transposed() const { return {data, columns, rows, column_step, row_step}; }
  Block Rows(int64_t first, int64_t count) const {
    return {data + first * row_step, count, columns, row_step, column_step};
  }
  Block Columns(int64_t first, int64_t count) const {
    return {data + first * column_step, rows, count, row_step, column_step};
  }
  Block Corner(int64_t first, int64_t count) const {
    return Rows(first, count).Columns(first, count);
  }

  T* data;
  int64_t rows;
  int64_t columns;
  int64_t row_step;
  int64_t column_step;
};

template <typename T>
Block<T> ByColumns(const T* data, int64_t rows, int64_t columns, int64_t column_step) {
  return {const_cast<T*>(data), rows, columns, 1, column_step};
}

// Which part of a square matrix is read, and what is done with it.
struct Triangle {
  bool lower;
  bool unit;    // Its diagonal is taken to hold ones.
  bool solves;  // Its inverse is applied.
};

// These are the plain loops. LAPACK's calls go through the innermost that their caller has made.
template <typename T>
class BlasLoops : public Innermost<BlasLoops<T>> {
 public:
  static constexpr int64_t kSmallTriangle = 32;

  BlasLoops() = default;
  virtual ~BlasLoops() = default;

  // c += factor a b, where c shares no element with the others.
  virtual void AddProduct(T factor, const Block<T>& a, const Block<T>& b, const Block<T>& c) const;
  // b = a b, or the x with a x = b. a has at most kSmallTriangle rows.
  virtual void ApplySmall(Triangle triangle, const Block<T>& a, const Block<T>& b) const;
  // The same for any a.
  void Apply(Triangle triangle, const Block<T>& a, const Block<T>& b) const;
};

extern template class BlasLoops<float>;
extern template class BlasLoops<double>;

}  // namespace flatgrad::primitives
