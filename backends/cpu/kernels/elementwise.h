// The table of vector primitives that fused regions run, one tile at a time.
//
// A lookup picks the loop for the best instruction set of this CPU. A loop allocates nothing, and
// an element's result does not depend on its place in the tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ops/primitives/element_op.h"

namespace flatgrad::kernels {

using ops::ElementOp;
using ops::IsComparison;
using ops::kElementOpCount;

// Rows of adjacent elements, aligned only to their own size. A `row_bytes` of 0 repeats one row.
struct Tile {
  std::byte* data;
  ptrdiff_t row_bytes;
};

// Computes out = f(a, b, c); operands past the arity are ignored. `rows` is at least 1, and
// `columns` is a positive multiple of ColumnMultiple(), unless the loop TakesAnyWidth. `out` may be
// exactly one of the operands, if their elements are of one size.
using ElementLoop = void (*)(const Tile& out, const Tile& a, const Tile& b, const Tile& c,
                             int64_t rows, int64_t columns);

// The float32 lanes in one vector: a power of two, at most 16.
int ColumnMultiple();

// Null if `op` does not take `dtype`.
ElementLoop FindElementLoop(ElementOp op, DType dtype);

// Whether that loop takes any count of columns, and touches nothing past them.
constexpr bool TakesAnyWidth(ElementOp op, DType dtype) {
  return dtype == kFloat32 && !IsComparison(op) && op != ElementOp::kSelect;
}

// Converts `a` as ConvertScalar does (scalar.h). Every pair of dtypes has one, equal ones included.
ElementLoop FindCastLoop(DType from, DType to);

}  // namespace flatgrad::kernels
