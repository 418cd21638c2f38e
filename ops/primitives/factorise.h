// Factorisations of matrices, by LAPACK, and the solvers that go with them.
#pragma once

#include "ops/primitives/blas.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// Operands are float32 or float64, are not empty, and have the same leading axes. As LAPACK wants,
// they hold each matrix transposed, so an a of m rows is [..., n, m], and k is the lesser size. So
// do the results, unless noted. A factorisation of a matrix that is not finite is all NaN.
enum class Factoring : uint8_t {
  kCholesky,  // a -> the upper u with u' u = a. Refuses an a that is not positive definite.
  kLu,  // A square a -> both factors in one matrix, and the int32 [n] rows of a that they give.
  kQr,  // a -> q, r
  kQrTriangle,      // a -> r
  kSvd,             // a -> s [k], u, v'
  kSingularValues,  // a -> s
  kEigen,           // a -> values [n, 2] and vectors [n, n, 2], each of which is a row.
  kSubstitute,      // A triangle a, and b -> the x with a x = b. Here nothing is transposed.
  // These two take float64 only.
  kRoot,       // a -> an orthogonal z and a quasi-triangular r, with a = z r r z'.
  kSylvester,  // Such an r, and c -> the x with r x + x r = c.
};

struct Factorise {
  Factoring kind;
  bool full = false;  // q, u and v are square.
  // For kSubstitute.
  bool lower = false;
  bool unit = false;
  bool transposed = false;  // a is stored so. `lower` is said of the matrix that is meant.
  bool checks = false;      // A zero on the diagonal is refused.
  // The share that is only rounding: for kRoot, of the largest element, by which an eigenvalue may
  // be negative; for `checks`, of what lies before it in its line, up to which an element is a
  // zero.
  double noise = 0;

  const char* name() const {
    constexpr const char* kNames[] = {
        "cholesky",        "lu",    "qr",         "qr_triangle", "svd",
        "singular_values", "eigen", "substitute", "root",        "sylvester"};
    return kNames[static_cast<int>(kind)];
  }
  Attrs Parameters() const;
  double Flops(TypeSpan inputs) const;
  Types Infer(TypeSpan inputs) const;
  void Reference(const Arrays& arrays) const;

  static int64_t CountOf(TypeSpan inputs);  // Of matrices.
  // The room for Run, a multiple of 64. Refuses a matrix that is too large for LAPACK's integers.
  int64_t WorkBytes(TypeSpan inputs) const;
  // Works on one matrix of the batch. `loops` are the innermost.
  template <typename T>
  void Run(const Arrays& arrays, int64_t index, const BlasLoops<T>& loops,
           absl::Span<std::byte> work) const;
};

}  // namespace flatgrad::primitives
