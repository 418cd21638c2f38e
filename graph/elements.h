// Plain loops over tensors and their shapes, for work that is not worth a graph. Internal.
#pragma once

#include "graph/tensor.h"

namespace flatgrad {

bool AllFinite(const Tensor& tensor);  // True for integers.

// Writes the given rows of the first axis one after the other, going round past the last. A scalar
// writes its one element. It allocates nothing.
void CopyRows(const Tensor& array, IntSpan rows, std::byte* to);

// A dense copy of the elements that these strides reach, all of which must lie in the array.
Tensor Strided(const Tensor& array, const Shape& shape, IntSpan strides);
// A copy whose axis i is the array's axis order[i].
Tensor Permuted(const Tensor& array, IntSpan order);

// Whether `shape` has the declared sizes, of which kAnySize stands for any.
bool FitsDeclared(IntSpan shape, IntSpan declared);

TensorType Stacked(TensorType row, int64_t count);  // With a new first axis.
Shape WithoutOnes(IntSpan shape);                   // Without its axes of size 1.

// With the axis `from` at the place `to`. An array is shared if those are equal, and else copied.
Shape WithAxisMoved(Shape shape, int64_t from, int64_t to);
Tensor WithAxisMoved(const Tensor& array, int64_t from, int64_t to);

}  // namespace flatgrad
