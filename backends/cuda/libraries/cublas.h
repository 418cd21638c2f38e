// Large products, through cuBLASLt.
#pragma once

#include "backends/cuda/libraries/library_plan.h"
#include "graph/dtype.h"

namespace flatgrad::cuda {

// result = relu(scale * a b + bias + addend), row-major, for a batch of matrices.
struct ProductSpec {
  struct Operand {
    bool transposed;
    int64_t leading;  // Elements from one stored row to the next.
    int64_t batch_stride;
    int alignment;  // Of its address, in bytes.

    auto operator<=>(const Operand&) const = default;
  };
  DType operands;
  DType result;
  bool tf32;
  int64_t batch, m, n, k;
  Operand a, b;
  double scale = 1;
  bool bias = false;    // One for each column.
  bool addend = false;  // Like the result. These three are aligned to 16 bytes.
  bool relu = false;

  auto operator<=>(const ProductSpec&) const = default;
};

// Its addresses are those of a, b, the result, and the bias and the addend that it has. There is no
// plan if the library has no algorithm.
std::optional<LibraryPlan> PlanProduct(const Gpu& gpu, const ProductSpec& spec);

}  // namespace flatgrad::cuda
