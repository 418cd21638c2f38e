#include "ops/support/matrices.h"

#include <algorithm>
#include <limits>

#include "base/joined.h"
#include "base/refusal.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {

void RequireMatrices(Expr x, const char* name) {
  if (x.rank() < 2) Refuse(name, " must hold matrices in its last two axes, but is ", ToString(x));
}

void RequireSquare(Expr x, const char* name) {
  if (x.rank() < 2 || x.dim(-1) != x.dim(-2))
    Refuse(name, " must hold square matrices, but is ", ToString(x));
}

Shape BatchOf(Expr x) { return {x.shape().begin(), x.shape().end() - 2}; }

Expr Band(Expr x, int64_t lowest, int64_t highest) {
  const int64_t reach = x.dim(-2) + x.dim(-1);
  const DType dtype = reach < std::numeric_limits<int32_t>::max() / 2 ? kInt32 : kInt64;
  const Expr column = Arange(x, x.dim(-1), dtype);
  const auto diagonal = [&](int64_t number) {
    const auto bounded = static_cast<double>(std::clamp(number, -reach, reach));
    return ArangeAlong(x, x.dim(-2), 0, 2, dtype) + bounded;
  };
  if (lowest == highest) return Equal(column, diagonal(lowest));
  if (lowest <= -kMaxElements) return column <= diagonal(highest);
  const Expr above = column >= diagonal(lowest);
  return highest >= kMaxElements ? above : And(above, column <= diagonal(highest));
}

Expr Diagonal(Expr x) {
  RequireMatrices(x, "x");
  const Shape shape = Joined(BatchOf(x), Ints{std::min(x.dim(-2), x.dim(-1))});
  return Reshape(x.size() == 0 ? x : Take(AsFlatTable(x), DiagonalPlaces(x)), shape);
}

Expr AsFlatTable(Expr x) {
  return Reshape(x, {1, ElementCount(BatchOf(x)), x.dim(-2) * x.dim(-1), 1});
}

Expr DiagonalPlaces(Expr x) {
  return ArangeAlong(x, std::min(x.dim(-2), x.dim(-1)), 2, 4) * IntConstant(x, x.dim(-1) + 1);
}

Expr Flipped(Expr x) { return SwapAxes(x, -2, -1); }

Expr Identity(Expr like, int64_t size) {
  return OnBand(Full(like, {like.dtype(), {size, size}}, 1), 0, 0);
}

Expr OnBand(Expr x, int64_t lowest, int64_t highest) {
  return x.size() == 0 ? x : Where(Band(x, lowest, highest), x, 0);
}

}  // namespace flatgrad::ops
