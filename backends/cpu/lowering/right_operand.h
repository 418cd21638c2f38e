// Lays out a product's right operand for the kernels, by a step of its own, which for a constant
// runs once. The layout depends on the operand alone, so all plans share it.
#pragma once

#include <optional>

#include "backends/cpu/kernels/coded_matrix.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {

inline kernels::Steps MatrixSteps(const Layout& x) {
  return {x.strides.end()[-2], x.strides.back()};
}

struct LaidOut {
  TensorType type;                        // Of the matrix that it stands for.
  std::optional<kernels::Coding> coding;  // Without one, it is packed floats.
  bool transposed = false;                // The matrix is the transpose of the coded one.
  bool meets_bytes = false;               // See Unblock.

  const char* name() const;  // Of a product with it.
  Attrs Parameters() const;
};

// For a `b` that is one matrix. If these find a layout, `b` becomes the value that holds it. The
// first is for floats that were made from fewer bits. `rows` are those of the other operand.
std::optional<LaidOut> LayOutNarrow(Id& b, int64_t rows, ProgramBuilder& builder);
std::optional<LaidOut> LayOutConstant(Id& b, int64_t rows, ProgramBuilder& builder);

}  // namespace flatgrad::cpu
