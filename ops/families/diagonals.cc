// Diagonals and bands of matrices, which are the last two axes, and moves along an axis.
#include <algorithm>

#include "base/joined.h"
#include "ops/language/registry.h"
#include "ops/support/indexing.h"
#include "ops/support/matrices.h"

namespace flatgrad::ops {
namespace {

Expr SetDiagonal(Expr x, Expr d) {
  RequireMatrices(x, "x");
  const Shape shape = Joined(BatchOf(x), Ints{std::min(x.dim(-2), x.dim(-1))});
  Require(d.shape() == shape, "the diagonal of ", ToString(x), " has shape ", ToString(shape),
          ", but d is ", ToString(d));
  if (x.size() == 0) return x;
  return Reshape(Put(AsFlatTable(x), DiagonalPlaces(x), Reshape(d, {1, -1, d.dim(-1), 1}),
                     primitives::Combine::kReplace),
                 x.shape());
}

Expr DiagonalMatrix(Expr d) {
  Require(d.rank() > 0, "d must have an axis, but is ", ToString(d));
  const Expr zeros = Full(d, {d.dtype(), Joined(d.shape(), Ints{d.dim(-1)})}, 0);
  if (d.size() == 0) return zeros;
  const Expr rows = Reshape(d, {1, -1, d.dim(-1), 1});
  return Reshape(PutOnZeros(d.dim(-1) * d.dim(-1), DiagonalPlaces(zeros), rows), zeros.shape());
}

// DiagonalPlaces for a tensor whose shape is `half` twice over. They are counted axis by axis,
// since saving as ONNX holds the constants for many sizes at once.
Expr TensorDiagonalPlaces(Expr beside, IntSpan half) {
  Expr place = IntConstant(beside, 0);
  for (const int64_t size : half) {
    place = Reshape(place, {place.size(), 1}) * IntConstant(beside, size) + Arange(beside, size);
  }
  return Reshape(place, {1, 1, place.size(), 1}) * IntConstant(beside, place.size() + 1);
}

Expr TensorDiagonal(Expr x) {
  const Shape shape = Joined(x.shape(), x.shape());
  CheckShape(shape);
  if (x.size() == 0) return Reshape(x, shape);
  const Expr rows = Reshape(x, {1, 1, x.size(), 1});
  return Reshape(PutOnZeros(ElementCount(shape), TensorDiagonalPlaces(x, x.shape()), rows), shape);
}

Expr TensorDiagonalPart(Expr x) {
  const IntSpan half = IntSpan(x.shape()).first(x.rank() / 2);
  Require(x.shape() == Joined(Shape(half.begin(), half.end()), half),
          "the shape of x must be some sizes twice over, but is ", ToString(x.shape()));
  if (x.size() == 0) return Reshape(x, half);
  return Reshape(Take(Reshape(x, {1, 1, x.size(), 1}), TensorDiagonalPlaces(x, half)), half);
}

Expr BandPart(const Call& call) {
  RequireMatrices(call[0], "x");
  const auto count = [&](size_t index, const char* name) {
    const int64_t given = call[index] ? call[index].ReadInt() : call.Int(name);
    return given < 0 ? kMaxElements : given;
  };
  return OnBand(call[0], -count(1, "min_lower"), count(2, "max_upper"));
}

Expr UpperTriangle(const Call& call) {
  Expr x = call[0];
  if (x.rank() == 1) x = BroadcastTo(x, {x.size(), x.size()});
  RequireMatrices(x, "x");
  return Upper(x, call.Int("diag"));
}

Expr Cross(Expr a, Expr b) {
  Require(a.rank() > 0 && b.rank() > 0 && a.dim(-1) == 3 && b.dim(-1) == 3,
          "the last axis must have 3 elements, but the operands are ", ToString(a), " and ",
          ToString(b));
  const auto term = [&](int i, int j) { return Slice(a, -1, i, 1) * Slice(b, -1, j, 1); };
  return Concat({term(1, 2) - term(2, 1), term(2, 0) - term(0, 2), term(0, 1) - term(1, 0)}, -1);
}

Expr Roll(const Call& call) {
  const Ints shifts = call[1].ReadInts();
  const Ints axes = call[2] ? call[2].ReadInts() : Ints{0};
  Require(shifts.size() == 1 || shifts.size() == axes.size(), "there are ", shifts.size(),
          " shifts for ", axes.size(), " axes");
  Expr x = call[2] ? call[0] : Reshape(call[0], {call[0].size()});
  for (size_t index = 0; index < axes.size(); ++index) {
    const int64_t size = x.dim(axes[index]);
    if (size == 0) continue;
    const int64_t shift = (shifts[index % shifts.size()] % size + size) % size;
    const Exprs parts = Split(x, axes[index], {size - shift, shift});
    x = Concat({parts[1], parts[0]}, axes[index]);
  }
  return Reshape(x, call[0].shape());
}

}  // namespace

void AddDiagonalsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "matrix_diag",
      .doc = "A square matrix for each diagonal along the last axis.",
      .inputs = {"d"},
      .expand = DiagonalMatrix,
      .samples = {"[1,2]{1,2} -> [1,2,2]{1,0,0,2}", "[2,0]"},
      .rejects = {{"[]", "an axis"}},
  }));
  registry.Add(MovingData({
      .name = "matrix_diag_part",
      .doc = "The diagonal of each matrix, which need not be square.",
      .inputs = {"x"},
      .expand = Diagonal,
      .samples = {"[3,2]{1,2,3,4,5,6} -> [2]{1,4}", "[2,2,3]", "[2,0,3]"},
      .rejects = {{"[3]", "matrices"}},
  }));
  registry.Add(MovingData({
      .name = "matrix_set_diag",
      .doc = "Each matrix with its diagonal replaced.",
      .inputs = {"x", "d"},
      .expand = SetDiagonal,
      .samples = {"[3,2]{1,2,3,4,5,6} [2]{8,9} -> [3,2]{8,2,3,9,5,6}", "[2,2,3] [2,2]"},
      .rejects = {{"[2,3] [3]", "has shape [2]"}},
  }));
  registry.Add({
      .name = "trace",
      .doc = "The sum of each matrix's diagonal.",
      .inputs = {"x"},
      .dtypes = kNumbers,
      .expand = [](Expr x) { return Cast(Sum(Diagonal(x), {-1}), x.dtype()); },
      .samples = {"[2,3]{1,2,3,4,5,6} -> []{6}", "[2,3,3]"},
  });
  registry.Add(MovingData({
      .name = "diag",
      .doc = "matrix_diag with all axes taken as one, so that the result has x's shape twice.",
      .inputs = {"x"},
      .expand = TensorDiagonal,
      .samples = {"[2]{1,2} -> [2,2]{1,0,0,2}", "[2,1]{1,2} -> [2,1,2,1]{1,0,0,2}"},
  }));
  registry.Add(MovingData({
      .name = "diag_part",
      .doc = "Undoes diag.",
      .inputs = {"x"},
      .expand = TensorDiagonalPart,
      .samples = {"[2,2]{1,2,3,4} -> [2]{1,4}", "[2,1,2,1]{1,2,3,4} -> [2,1]{1,4}"},
      .rejects = {{"[2,3]", "twice over"}},
  }));
  registry.Add(MovingData({
      .name = "matrix_band_part",
      .doc = "Keeps so many diagonals below and above the main one, or all on a side whose count "
             "is negative. The rest becomes 0.",
      .inputs = {"x", Optional(Index("min_lower")), Optional(Index("max_upper"))},
      .attrs = {{"min_lower", -1}, {"max_upper", -1}},
      .expand = BandPart,
      .samples = {"[2,3]{1,2,3,4,5,6} min_lower=0 max_upper=1 -> [2,3]{1,2,0,0,5,6}",
                  "[2,2]{1,2,3,4} int32[]{-1} int32[]{0} -> [2,2]{1,0,3,4}"},
  }));
  registry.Add(MovingData({
      .name = "triu",
      .doc = "Keeps the diagonal diag, counted upward, and those above it. A vector stands for "
             "each row of a square matrix.",
      .inputs = {"x"},
      .attrs = {{"diag", 0}},
      .expand = UpperTriangle,
      .samples = {"[2,3]{1,2,3,4,5,6} diag=1 -> [2,3]{0,2,3,0,0,6}", "[2]{1,2} -> [2,2]{1,2,0,2}"},
  }));
  registry.Add({
      .name = "cross",
      .doc = "The cross product along a last axis of 3. The other axes broadcast.",
      .inputs = {"a", "b"},
      .dtypes = kNumbers,
      .expand = Cross,
      .samples = {"[3]{1,2,3} [3]{4,5,7} -> [3]{-1,5,-3}", "[2,3] [3]"},
      .rejects = {{"[2] [2]", "3 elements"}},
  });
  registry.Add(MovingData({
      .name = "roll",
      .doc = "Moves the elements along each axis by its shift, and those that leave come in at the "
             "other end. Without axes, x counts as flat.",
      .inputs = {"x", Index("shifts"), Optional(Index("axes"))},
      .expand = Roll,
      .samples = {"[2,3]{1,2,3,4,5,6} int32[2]{1,-4} int32[2]{0,-1} -> [2,3]{5,6,4,2,3,1}",
                  "[2,2]{1,2,3,4} int32[]{1} -> [2,2]{4,1,2,3}"},
      .rejects = {{"[2,3] int32[2]{1,1} int32[1]{0}", "2 shifts for 1"}},
  }));
}

}  // namespace flatgrad::ops
