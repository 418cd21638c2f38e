// The parts of the table behind elementwise.h, one for each source file. Each returns null for an
// op or dtype that is not its own.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/elementwise.h"

namespace flatgrad::kernels {

ElementLoop FindFloatLoop(ElementOp op, DType dtype);    // Arithmetic on float32 and float64.
ElementLoop FindMathLoop(ElementOp op, DType dtype);     // Vector transcendentals on float32.
ElementLoop FindLibmLoop(ElementOp op, DType dtype);     // Transcendentals, element by element.
ElementLoop FindIntegerLoop(ElementOp op, DType dtype);  // Arithmetic on integers and bool.
ElementLoop FindMaskLoop(ElementOp op, DType dtype);     // Comparisons and select.

template <typename T>
T* RowOf(const Tile& tile, int64_t row) {
  return reinterpret_cast<T*>(tile.data + row * tile.row_bytes);
}

}  // namespace flatgrad::kernels
