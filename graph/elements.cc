#include "graph/elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/refusal.h"

namespace flatgrad {

bool AllFinite(const Tensor& tensor) {
  if (!IsFloat(tensor.dtype())) return true;
  if (tensor.dtype() == kFloat64) {
    return std::all_of(tensor.data<double>(), tensor.data<double>() + tensor.size(),
                       [](double x) { return std::isfinite(x); });
  }
  const Tensor floats = tensor.Cast(kFloat32);
  return std::all_of(floats.data<float>(), floats.data<float>() + floats.size(),
                     [](float x) { return std::isfinite(x); });
}

void CopyRows(const Tensor& array, IntSpan rows, std::byte* to) {
  if (array.rank() == 0) return static_cast<void>(std::memcpy(to, array.data(), array.bytes()));
  const int64_t count = array.shape()[0];
  const int64_t bytes = ElementCount(IntSpan(array.shape()).subspan(1)) * SizeOf(array.dtype());
  for (const int64_t row : rows) {
    std::memcpy(to, array.data() + (row < count ? row : row % count) * bytes, bytes);
    to += bytes;
  }
}

Tensor Strided(const Tensor& array, const Shape& shape, IntSpan strides) {
  Tensor result = Tensor::Uninitialized({array.dtype(), shape});
  const int width = SizeOf(array.dtype());
  const Ints dense = DenseStrides(shape);
  int moved = result.rank();  // The last axes that are dense already are copied as one run.
  while (moved > 0 && strides[moved - 1] == dense[moved - 1]) --moved;
  const int64_t run = ElementCount(IntSpan(shape).subspan(moved)) * width;
  Ints index(moved);
  for (int64_t to = 0, from = 0, end = result.bytes(); to < end; to += run) {
    std::memcpy(result.mutable_data() + to, array.data() + from * width, run);
    int axis = moved - 1;
    for (; axis >= 0 && index[axis] + 1 == shape[axis]; --axis) {
      from -= strides[axis] * std::exchange(index[axis], 0);
    }
    if (axis < 0) break;
    ++index[axis];
    from += strides[axis];
  }
  return result;
}

Tensor Permuted(const Tensor& array, IntSpan order) {
  return Strided(array, Permuted(array.shape(), order),
                 Permuted(DenseStrides(array.shape()), order));
}

bool FitsDeclared(IntSpan shape, IntSpan declared) {
  return std::ranges::equal(shape, declared, [](int64_t size, int64_t wanted) {
    return wanted == kAnySize || size == wanted;
  });
}

TensorType Stacked(TensorType row, int64_t count) {
  row.shape.insert(row.shape.begin(), count);
  return row;
}

Shape WithoutOnes(IntSpan shape) {
  Shape rest;
  for (const int64_t size : shape) {
    if (size != 1) rest.push_back(size);
  }
  return rest;
}

Shape WithAxisMoved(Shape shape, int64_t from, int64_t to) {
  Require(std::min(from, to) >= 0 && std::max(from, to) < std::ssize(shape), "an array of rank ",
          shape.size(), " cannot have its axis ", from, " moved to ", to, ".");
  const int64_t size = shape[from];
  shape.erase(shape.begin() + from);
  shape.insert(shape.begin() + to, size);
  return shape;
}

Tensor WithAxisMoved(const Tensor& array, int64_t from, int64_t to) {
  return from == to ? array : Permuted(array, WithAxisMoved(Iota(array.rank()), from, to));
}

}  // namespace flatgrad
