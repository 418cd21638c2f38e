// A tensor's type, its quantisation and its elements, between a file's forms and ours. Each refuses
// (see refusal.h) a tensor that is damaged, and calls Unsupported for one that we cannot hold.
#pragma once

#include "graph/tensor.h"
#include "io/models/tflite/file/file.h"

namespace flatgrad::importers::tflite {

// Integers of under 8 bits are held as bytes, and complex numbers as their two parts.
DType DTypeOf(const ArrayT& tensor);
inline bool IsComplex(const ArrayT& tensor) {
  return tensor.type == Type::Complex64 || tensor.type == Type::Complex128;
}
Shape DeclaredShape(const ArrayT& tensor);  // With kAnySize for a free axis.
// Of its elements. A complex one has its two parts on a further axis.
TensorType TypeOf(const ArrayT& tensor);
Ints RangeOf(const ArrayT& tensor);  // The lowest and the highest of its integers.

// The real value of an integer is scale * (integer - zero_point).
struct Grid {
  Tensor scale;                 // float32: a scalar, or a vector along the axis.
  Tensor zero_point;            // Likewise, in the integers' dtype.
  std::optional<int64_t> axis;  // If there are several scales.
};
bool IsQuantized(const ArrayT& tensor);
Grid GridOf(const ArrayT& tensor);
void SetGrid(const Grid& grid, ArrayT& tensor);

// Dense, in TypeOf(tensor). They share the bytes where they can.
Tensor ElementsOf(const ArrayT& tensor, const SharedBytes& bytes);
SharedBytes EncodedAs(const ArrayT& tensor, const Tensor& elements);

Tensor RealValues(const Tensor& integers, const Grid& grid);  // In float32.

}  // namespace flatgrad::importers::tflite
