// Where the largest and smallest elements are.
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/order.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

template <bool kLargest>
Expr ArgExtreme(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  Require(x.dim(axis) > 0, "axis ", axis, " of ", ToString(x), " is empty, so it has no extreme");
  const Ints order = MemoryOrderOf(x);
  const Ints places = InversePermutation(order);
  const Expr lines = AroundAxis(Transpose(x, order), static_cast<int>(places[axis]));
  const Expr found =
      Emit(primitives::FindExtreme{kLargest, call.Bool("select_last_index")}, {lines})[0];
  const Expr position =
      Transpose(Reshape(found, Permuted(WithSize(x.shape(), axis, 1), order)), places);
  return call.Bool("keep_dims") ? position : Squeeze(position, axis);
}

Exprs RankLinesOp(const Call& call) {
  return Emit(primitives::Rank{call.Int("count"), call.Bool("largest")}, call.inputs());
}

Exprs TopK(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  const int64_t k = call[1] ? call[1].ReadInt() : call.Int("k");
  Require(k >= 0 && k <= x.dim(axis), "k is ", k, ", but axis ", axis, " of ", ToString(x), " has ",
          x.dim(axis), " elements");
  const Expr lines = LineByLine(x, axis);
  const Expr positions = RankLines(lines, k, call.Bool("largest"));
  const Shape shape = WithSize(x.shape(), axis, k);
  return {Reshape(Take(lines, positions), shape), Reshape(positions, shape)};
}

Op ArgOp(Op op) {
  op.inputs = {Setting("x")};
  op.attrs = {{"axis", 0}, {"keep_dims", false}, {"select_last_index", false}};
  op.no_gradient = true;
  return MovingData(std::move(op));
}

}  // namespace

void AddRankingOps(OpRegistry& registry) {
  registry.Add(ArgOp({
      .name = "argmax",
      .doc = "The int64 position of the first maximum along an axis, or of the last. A NaN wins.",
      .expand = ArgExtreme<true>,
      .samples = {"[2,3]{1,3,3,5,4,0} axis=1 keep_dims=true -> int64[2,1]{1,0}",
                  "[3]{1,3,3} select_last_index=true -> int64[]{2}",
                  "[3]{inf,nan,nan} -> int64[]{1}", "[2]{-inf,-inf} -> int64[]{0}", "[2,0]"},
      .rejects = {{"[0,2]", "is empty"}},
  }));
  registry.Add(ArgOp({
      .name = "argmin",
      .doc = "The int64 position of the first minimum along an axis, or of the last. A NaN wins.",
      .expand = ArgExtreme<false>,
      .samples = {"[2,3]{1,4,3,5,4,0} -> int64[3]{0,0,1}",
                  "[4]{nan,-inf,nan,0} select_last_index=true -> int64[]{2}"},
  }));
  registry.Add(MovingData({
      .name = "rank_lines",
      .doc = "The sort beneath top_k; see RankLines.",
      .inputs = {"x"},
      .attrs = {RequiredAttr("count", AttrType::kInt), RequiredAttr("largest", AttrType::kBool)},
      .no_gradient = true,
      .internal = true,
      .expand = RankLinesOp,
      .samples = {"[1,1,3,1]{2,0,1} count=2 largest=false -> int64[1,1,2,1]{1,2}"},
  }));
  registry.Add(MovingData({
      .name = "top_k",
      .doc = "The k largest or smallest elements along an axis, always sorted, and their int64 "
             "positions. Of equal elements the earlier comes first, and NaN is the largest.",
      .inputs = {"x", Optional(Index("k"))},
      .outputs = {"values", "indices"},
      .attrs =
          {OptionalAttr("k", AttrType::kInt), {"axis", -1}, {"largest", true}, {"sorted", true}},
      .expand = TopK,
      .samples = {"[4]{1,4,2,3} int64[]{2} -> [2]{4,3} int64[2]{1,3}",
                  "[3,2]{5,1,2,1,3,0} k=2 axis=0 largest=false kink -> [2,2]{2,0,3,1} "
                  "int64[2,2]{1,2,2,0}",
                  "[3]{1,nan,inf} k=2 kink -> [2]{nan,inf} int64[2]{1,2}", "[2,3] k=0"},
      .rejects = {{"[3] k=4", "k is 4"}},
  }));
}

}  // namespace flatgrad::ops
