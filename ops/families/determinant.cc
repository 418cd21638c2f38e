// The determinant, by Gaussian elimination. It is defined in ops, which gives every derivative, and
// a primitive gives the value and the first.
//
// With complete pivoting, a singular matrix meets its zero pivots last. So the gradient is the
// matrix of cofactors there too, where the usual det * inverse' is NaN.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/elimination.h"
#include "ops/support/matrices.h"

namespace flatgrad::ops {
namespace {

// The definition has a step for each row, and its gradient keeps each step's matrix.
constexpr int64_t kMaxRows = 512;

// Swaps line 0 of each matrix along `axis` with its line `other`, which is [batch, 1].
Expr SwapWithFirst(Expr matrices, int axis, Expr other) {
  const Expr line = Arange(matrices, matrices.dim(axis));
  const Expr order = Where(Equal(line, 0), other, Where(Equal(line, other), 0, line));
  const Expr indices = BroadcastTo(ExpandDims(order, 3 - axis), matrices.shape());
  return Apply("gather_elements", {matrices, indices}, {{"axis", axis}});
}

// [batch, n, n]
Expr Matrices(Expr x) {
  RequireSquare(x, "x");
  return Reshape(x, {ElementCount(BatchOf(x)), x.dim(-1), x.dim(-1)});
}

Expr Determinant(Expr x) {
  Expr rest = Matrices(x);
  Require(x.dim(-1) <= kMaxRows, ToString(x), " is over the limit of ", kMaxRows,
          " rows for a second derivative or a check");
  const Shape shape(x.shape().begin(), x.shape().end() - 2);
  if (x.size() == 0) return Full(x, {x.dtype(), shape}, 1);
  const int64_t batch = rest.dim(0);
  Expr product = Full(x, {x.dtype(), {batch, 1}}, 1);
  for (int64_t rows = x.dim(-1); rows > 2; --rows) {
    const Expr largest = Apply("argmax", {Reshape(Abs(rest), {batch, rows * rows})},
                               {{"axis", 1}, {"keep_dims", true}});
    const Expr row = largest / static_cast<double>(rows);
    const Expr column = largest - row * static_cast<double>(rows);
    rest = SwapWithFirst(SwapWithFirst(rest, 1, row), 2, column);
    const Exprs parts = Split(rest, 1, {1, rows - 1});
    const Exprs top = Split(parts[0], 2, {1, rows - 1});
    const Exprs below = Split(parts[1], 2, {1, rows - 1});
    rest = below[1] - below[0] / Where(Equal(top[0], 0), 1, top[0]) * top[1];
    const Expr pivot = Squeeze(top[0], 2);
    product = product * Where(Equal(Equal(row, 0), Equal(column, 0)), pivot, -pivot);
  }
  // The last two rows need no pivot, which keeps the curvature where both of theirs would be zero.
  const auto at = [&](int64_t place) { return Slice(Reshape(rest, {batch, -1}), 1, place, 1); };
  return Reshape(product * (rest.dim(1) == 1 ? at(0) : at(0) * at(3) - at(1) * at(2)), shape);
}

Expr FastDeterminant(Expr x) {
  if (x.size() == 0) return {};
  const Expr flat = Emit(primitives::Eliminate{/*cofactors=*/false}, {Matrices(x)})[0];
  return Reshape(flat, IntSpan(x.shape()).first(x.rank() - 2));
}

Exprs FastDeterminantBp(const Backward& b) {
  if (b[0].size() == 0) return {};
  const Expr cofactors = Emit(primitives::Eliminate{/*cofactors=*/true}, {Matrices(b[0])})[0];
  return {Reshape(Chain(Reshape(b.upstream(), {-1, 1, 1}), cofactors), b[0].shape())};
}

}  // namespace

void AddDeterminantOps(OpRegistry& registry) {
  registry.Add({
      .name = "matrix_determinant",
      .doc = "The determinant of each matrix. Its gradient is exact for singular ones too.",
      .inputs = {"x"},
      .expand = Determinant,
      .fast = FastDeterminant,
      .fast_bp = FastDeterminantBp,
      .samples = {"[2,2]{1,2,3,4} -> []{-2} <- [2,2]{4,-3,-2,1}", "[2,3,3]", "[1,1]{5} -> []{5}",
                  "[2,2]{1,2,2,4} -> []{0} <- [2,2]{4,-2,-2,1}",
                  "[3,3]{0,2,0,0,0,4,1,0,0} -> []{8}",
                  "[3,3]{1,2,3,2,4,6,4,8,12} -> []{0} <- [3,3]{0,0,0,0,0,0,0,0,0}",
                  "[0,0] -> []{1}"},
      .rejects = {{"[2,3]", "square"}},
  });
}

}  // namespace flatgrad::ops
