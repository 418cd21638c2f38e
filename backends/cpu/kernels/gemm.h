// The matrix product for float and double: blocked, threaded, over any strides.
//
// A Gemm is made once for a shape and may then run on many threads at once. A run allocates
// nothing, follows IEEE (0 x inf is NaN), and gives the same bits for any number of workers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/gemm_plan.h"
#include "backends/cpu/kernels/workers.h"

namespace flatgrad::kernels {

template <typename T>
class Gemm {
 public:
  explicit Gemm(GemmShape shape);

  Needs needs() const;
  const GemmPlan& plan() const { return plan_; }

  // Overwrites c, which overlaps neither operand. A coded b is passed as if it were floats. The
  // epilogue sees it as [batches * m, n].
  void Run(const T* a, const T* b, T* c, std::byte* scratch, const Workers& workers,
           const Epilogue* epilogue = nullptr) const;

 private:
  const GemmBlocks<T>* blocks_;
  GemmPlan plan_;
  const PairBlocks* pairs_;  // These three are null unless the plan needs them.
  const CodedLoops* coded_;
  CodedByteProduct bytes_;
};

// Lays out b [k, n] for GemmShape::b_packed, in FindGemmBlocks<T>().PackedElements(k, n) elements.
// The layout suits any m, and holds only for this instruction set.
template <typename T>
void PackRight(const Matrix<T>& b, int64_t k, int64_t n, T* packed, const Workers& workers);

// Its inverse, to a dense b.
template <typename T>
void UnpackRight(const T* packed, int64_t k, int64_t n, T* b);

extern template class Gemm<float>;
extern template class Gemm<double>;

}  // namespace flatgrad::kernels
