// The two loops beneath LAPACK's factorisations, in vectors and on the workers. They give the same
// bits for any number of those.
#pragma once

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/blas.h"

namespace flatgrad::kernels {

template <typename T>
class FastBlasLoops final : public primitives::BlasLoops<T> {
 public:
  using Block = primitives::Block<T>;

  // The scratch that each of the workers must have, for matrices with no longer side than this.
  static int64_t ScratchBytes(int64_t longest);

  explicit FastBlasLoops(const Workers& workers);

  void AddProduct(T factor, const Block& a, const Block& b, const Block& c) const override;
  void ApplySmall(primitives::Triangle triangle, const Block& a, const Block& b) const override;

  struct Vectors;

 private:
  void AddToColumn(T factor, const Block& a, const Block& x, const Block& y) const;
  void AddToRows(T factor, const Block& a, const Block& b, const Block& c) const;

  const Workers& workers_;
  const GemmBlocks<T>& blocks_;
  const Vectors& vectors_;
};

extern template class FastBlasLoops<float>;
extern template class FastBlasLoops<double>;

}  // namespace flatgrad::kernels
