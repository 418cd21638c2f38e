// Shapes, and the types of tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "graph/dtype.h"

namespace flatgrad {

// A short list of integers: sizes, strides, axes or a permutation.
using Ints = absl::InlinedVector<int64_t, 4>;
using IntSpan = absl::Span<const int64_t>;
using Shape = Ints;

inline constexpr int64_t kAnySize = -1;  // In a declared shape only.
inline constexpr int kMaxRank = 32;
// Far above any memory, and low enough that byte counts and strides cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

struct TensorType {
  DType dtype = kFloat32;
  Shape shape;

  int64_t size() const;  // In elements.
  int64_t bytes() const { return size() * SizeOf(dtype); }
  friend bool operator==(const TensorType&, const TensorType&) = default;
};

// The product of sizes that passed CheckShape.
int64_t ElementCount(IntSpan shape);

// Refuses a negative size, more than kMaxRank axes, or non-zero sizes whose product is over
// kMaxElements.
void CheckShape(IntSpan shape);

// Row-major strides, in elements.
Ints DenseStrides(IntSpan shape);

// NumPy's rule; nullopt if the shapes do not fit.
std::optional<Shape> BroadcastShapes(IntSpan a, IntSpan b);

// result[i] = values[permutation[i]].
Ints Permuted(IntSpan values, IntSpan permutation);
Ints InversePermutation(IntSpan permutation);
Ints Iota(int64_t count);  // 0, 1, ..., count - 1.

std::string ToString(IntSpan shape);           // "[2,3]"
std::string ToString(const TensorType& type);  // "float32[2,3]"

}  // namespace flatgrad
