// Small statistics of arrays, and their wording. Internal.
#pragma once

#include <string>
#include <vector>

#include "base/random.h"
#include "graph/tensor.h"

namespace flatgrad::debug {

using Numbers = std::vector<double>;

// All but the counts leave out what is not finite.
struct Summary {
  double least = 0;
  double most = 0;
  double norm = 0;  // The root of the sum of squares.
  int64_t zeros = 0;
  int64_t non_finite = 0;

  double largest() const { return most > -least ? most : -least; }
};
Summary Summarise(absl::Span<const double> numbers);
Summary Summarise(const Tensor& tensor);

// A large tensor is read so many elements at a time, which stay in the cache as doubles.
inline constexpr int64_t kPieceElements = 8192;
// As float64, the piece that starts at a flat index.
Tensor PieceAt(const Tensor& tensor, int64_t start);

// The median size among a sample of the finite non-zero numbers; 0 if there are none.
double TypicalSize(absl::Span<const double> numbers);

// The gap between 1 and the next number of a float dtype.
double EpsilonOf(DType dtype);

// Either sign, and a size from 0.5 to 1: never so small that an element goes unseen.
inline double RandomWeight(uint64_t key, int64_t index) {
  const double unit = RandomUnit(key, index);
  return unit - static_cast<double>(unit < 0.5);  // A branch would be mispredicted half the time.
}

inline bool HoldsFloats(const Tensor& tensor) { return tensor && IsFloat(tensor.dtype()); }

// A float tensor with each element moved by a few roundings of float32, or of a narrower dtype of
// its own. Any other tensor is returned as it is.
Tensor Jittered(const Tensor& tensor, uint64_t key);

Ints PositionOf(int64_t flat_index, IntSpan shape);

std::string Shown(double number);  // "0.123457", "NaN", "-inf"

}  // namespace flatgrad::debug
