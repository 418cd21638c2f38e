#include "graph/shape.h"

#include <numeric>

#include "absl/strings/str_join.h"
#include "base/refusal.h"

namespace flatgrad {

int64_t TensorType::size() const { return ElementCount(shape); }

int64_t ElementCount(IntSpan shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

void CheckShape(IntSpan shape) {
  if (shape.size() > kMaxRank)
    Refuse("a shape has ", shape.size(), " axes; the limit is ", kMaxRank);
  int64_t count = 1;
  for (const int64_t size : shape) {
    if (size < 0) Refuse("shape ", ToString(shape), " has a negative size");
    if (size > 0 && (__builtin_mul_overflow(count, size, &count) || count > kMaxElements)) {
      Refuse("shape ", ToString(shape), " is too large; the limit is 2^48 elements");
    }
  }
}

Ints DenseStrides(IntSpan shape) {
  Ints strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

std::optional<Shape> BroadcastShapes(IntSpan a, IntSpan b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape result(a.begin(), a.end());
  const size_t lead = a.size() - b.size();
  for (size_t axis = 0; axis < b.size(); ++axis) {
    int64_t& size = result[lead + axis];
    if (size == 1) {
      size = b[axis];
    } else if (b[axis] != 1 && b[axis] != size) {
      return std::nullopt;
    }
  }
  return result;
}

Ints Permuted(IntSpan values, IntSpan permutation) {
  Ints result;
  for (const int64_t from : permutation) result.push_back(values[from]);
  return result;
}

Ints InversePermutation(IntSpan permutation) {
  Ints inverse(permutation.size());
  for (size_t i = 0; i < permutation.size(); ++i) inverse[permutation[i]] = static_cast<int64_t>(i);
  return inverse;
}

Ints Iota(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::string ToString(IntSpan shape) {
  // Two for each axis, and some. A list that a damaged model computes can have millions.
  constexpr size_t kMostShown = 100;
  return absl::StrCat("[", absl::StrJoin(shape.subspan(0, kMostShown), ","),
                      shape.size() > kMostShown ? absl::StrCat(",... of ", shape.size()) : "", "]");
}

std::string ToString(const TensorType& type) {
  return absl::StrCat(NameOf(type.dtype), ToString(type.shape));
}

}  // namespace flatgrad
