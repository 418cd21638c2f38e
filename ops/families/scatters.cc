// Copies of a tensor with updates at listed positions.
#include "base/joined.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/indexed.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

using primitives::Combine;

Expr PutOp(const Call& call) {
  const Expr updates = call[1];
  const primitives::Put put = {static_cast<Combine>(call.Int("combine")), call.Int("size")};
  const TensorType type = put.Infer({call[0].type(), updates.type()})[0];
  if (updates.size() == 0) return call[2] ? call[2] : Full(updates, type, 0);
  Require(type.size() > 0, "every index is out of range for an axis of size 0");
  return Emit(put, call.inputs())[0];
}

// Whether each update is the last one to its position.
Expr IsLastUpdate(Expr indices, int64_t size) {
  const Expr turn = BroadcastTo(ArangeAlong(indices, indices.dim(2), 2, 4), indices.shape());
  return Equal(Take(PlaceOnZeros(size, indices, turn), indices), turn);
}

Exprs PutBp(const Backward& b) {
  const Expr indices = b[0];
  const Expr updates = b[1];
  const Expr table = b[2];
  const Expr upstream = b.upstream();
  const auto combine = static_cast<Combine>(b.Int("combine"));
  if (combine == Combine::kAdd) return {Expr(), Take(upstream, indices), upstream};
  if (combine == Combine::kReplace) {
    return {Expr(), Where(IsLastUpdate(indices, b.Int("size")), Take(upstream, indices), 0),
            table ? Put(upstream, indices, ZerosLike(updates), combine) : Expr()};
  }
  const Expr table_wins = Wins(table, b.output());
  const Expr update_wins = Wins(updates, Take(b.output(), indices));
  const Expr share = upstream / Put(Cast(table_wins, table.dtype()), indices,
                                    Cast(update_wins, table.dtype()), Combine::kAdd);
  return {Expr(), Where(update_wins, Take(share, indices), 0), Where(table_wins, share, 0)};
}

// Sorts the updates by position and multiplies each run together by doubling. That needs no
// division, so every derivative is exact at zeros.
Expr PutProduct(Expr table, Expr indices, Expr updates) {
  const int64_t count = indices.dim(2);
  const Expr positions = Where(indices < 0, indices + static_cast<double>(table.dim(2)), indices);
  const Expr order = RankLines(positions, count, /*largest=*/false);
  const Expr sorted = Take(positions, order);
  Expr products = Widened(Take(updates, order));
  for (int64_t reach = 1; reach < count; reach *= 2) {
    const auto earlier = [&](Expr x) { return Slice(x, 2, 0, count - reach); };
    const auto later = [&](Expr x) { return Slice(x, 2, reach, count - reach); };
    const Expr factors = Where(Equal(earlier(sorted), later(sorted)), earlier(products), 1);
    products = Concat({Slice(products, 2, 0, reach), later(products) * factors}, 2);
  }
  const Expr ones = Full(table, {products.dtype(), table.shape()}, 1);
  return Cast(Widened(table) * Put(ones, Take(indices, order), products, Combine::kReplace),
              table.dtype());
}

Expr FastPutProduct(Expr table, Expr indices, Expr updates) {
  const Exprs operands = {indices, Widened(updates), Widened(table)};
  return Cast(Emit(primitives::Put{Combine::kMultiply, table.dim(2)}, operands)[0], table.dtype());
}

// An update's slope is what its place held before it, times the updates after it.
Exprs FastPutProductBp(const Backward& b) {
  const Expr updates = Widened(b[2]);
  const Expr before = Emit(primitives::PutFactors{false}, {b[1], updates, Widened(b[0])})[1];
  const Exprs after = Emit(primitives::PutFactors{true}, {b[1], updates, Widened(b.upstream())});
  return {Where(Equal(b.upstream(), 0), 0, after[0]), Expr(),
          Where(Equal(Take(b.upstream(), b[1]), 0), 0, after[1] * before)};
}

// The table's own element counts as one of the terms. Integers round down.
Expr PutMean(Expr table, Expr indices, Expr updates) {
  const Expr sums = Put(Widened(table), indices, Widened(updates), Combine::kAdd);
  const auto ones = [&](Expr x) { return Full(x, {sums.dtype(), x.shape()}, 1); };
  const Expr counts = Put(ones(table), indices, ones(updates), Combine::kAdd);
  return Cast(Apply(IsFloat(table.dtype()) ? "divide" : "floordiv", {sums, counts}), table.dtype());
}

Expr PutReduced(const Call& call, Expr table, Expr indices, Expr updates) {
  constexpr int kProduct = static_cast<int>(Combine::kMultiply);  // The choices follow Combine.
  const int reduction = call.Choice("reduction", {"none", "add", "max", "min", "mul", "mean"});
  if (reduction == kProduct) {
    if (updates.size() == 0) return table;
    Require(table.size() > 0, "every index is out of range for an axis of size 0");
    return Apply("put_product", {table, indices, updates});
  }
  if (reduction > kProduct) return PutMean(table, indices, updates);
  return Put(table, indices, updates, static_cast<Combine>(reduction));
}

Expr ScatterElements(const Call& call) {
  Expr corner = call[0];
  const Expr indices = AsIndices(call[1]);
  const int axis = corner.Axis(call.Int("axis"));
  Require(indices.shape() == call[2].shape(), "indices ", ToString(call[1]), " and updates ",
          ToString(call[2]), " must have one shape");
  RequireCorner(call[1], corner, axis);
  // The indices may cover only a corner of x. What lies outside it is joined on again afterwards.
  Exprs outside(corner.rank());
  for (int other = 0; other < corner.rank(); ++other) {
    const int64_t covered = indices.dim(other);
    if (other == axis || covered == corner.dim(other)) continue;
    outside[other] = Slice(corner, other, covered, corner.dim(other) - covered);
    corner = Slice(corner, other, 0, covered);
  }
  Expr y = Reshape(PutReduced(call, LineByLine(corner, axis), LineByLine(indices, axis),
                              LineByLine(call[2], axis)),
                   corner.shape());
  for (int other = corner.rank(); other-- > 0;) {
    if (outside[other]) y = Concat({y, outside[other]}, other);
  }
  return y;
}

Expr ScatterNd(const Call& call) {
  const Expr x = call[0];
  const Expr indices = call[1];
  Require(indices.rank() > 0 && indices.dim(-1) <= x.rank(), "the last axis of indices ",
          ToString(indices), " must hold coordinates in ", ToString(x));
  const int depth = static_cast<int>(indices.dim(-1));
  const Expr positions = FlattenIndices(indices, IntSpan(x.shape()).first(depth));
  const Shape expected = Joined(positions.shape(), IntSpan(x.shape()).subspan(depth));
  Require(call[2].shape() == expected, "updates are ", ToString(call[2]), ", but indices ",
          ToString(indices), " into ", ToString(x), " need shape ", ToString(expected));
  const int64_t inner = SizeOfAxes(x, depth, x.rank());
  const Expr y = PutReduced(call, Reshape(x, {1, 1, SizeOfAxes(x, 0, depth), inner}),
                            Reshape(positions, {1, 1, positions.size(), 1}),
                            Reshape(call[2], {1, 1, positions.size(), inner}));
  return Reshape(y, x.shape());
}

Expr TensorScatter(const Call& call) {
  const Expr cache = call[0];
  const Expr update = call[1];
  const int axis = cache.Axis(call.Int("axis"));
  const bool circular = call.Choice("mode", {"linear", "circular"}) == 1;
  Require(axis > 0, "axis 0 is the batch, and cannot be the sequence axis");
  const int64_t batch = cache.dim(0);
  const int64_t size = cache.dim(axis);
  if (update.rank() != cache.rank() || WithSize(update.shape(), axis, size) != cache.shape() ||
      update.dim(axis) > size) {
    Refuse("the update ", ToString(update), " must have the shape of the cache ", ToString(cache),
           ", but may be shorter along axis ", axis);
  }
  const Expr given = call[2] ? call[2] : Full(cache, {kInt64, {batch}}, 0);
  Require(given.shape() == Shape{batch}, "write_indices is ", ToString(given),
          ", but the batch is ", batch);
  if (update.size() == 0) return cache;
  const int64_t count = update.dim(axis);
  const auto wrap = [&](Expr at) {
    return circular ? Apply("floormod", {at, IntsConstant(at, {size})}) : at;
  };
  const Expr starts =
      circular ? wrap(AsIndices(given)) : CheckedUpTo(given, size - count, "write index");
  const Expr indices = wrap(Reshape(starts, {batch, 1, 1, 1}) + ArangeAlong(cache, count, 2, 4));
  const auto as_table = [&](Expr x) {
    return Reshape(x, {batch, SizeOfAxes(x, 1, axis), x.dim(axis), -1});
  };
  return Reshape(Put(as_table(cache), indices, as_table(update), Combine::kReplace), cache.shape());
}

}  // namespace

void AddScattersOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "put",
      .doc = "The scatter beneath all others; see Put. Without a table it starts from zeros.",
      .inputs = {Index("indices"), "updates", Optional("table")},
      .attrs = {RequiredAttr("combine", AttrType::kInt), RequiredAttr("size", AttrType::kInt)},
      .internal = true,
      .expand = PutOp,
      .bp = PutBp,
      .samples = {"int64[1,1,2,1]{2,2} [1,1,2,1]{4,5} combine=0 size=3 -> [1,1,3,1]{0,0,5}"},
  }));
  registry.Add(MovingData({
      .name = "put_product",
      .doc = "The table after each update has multiplied its place; see Put.",
      .inputs = {"table", Index("indices"), "updates"},
      .internal = true,
      .expand = PutProduct,
      .fast = FastPutProduct,
      .fast_bp = FastPutProductBp,
      .samples = {"[1,1,2,1]{1,2} int64[1,1,2,1]{1,1} [1,1,2,1]{3,4} -> [1,1,2,1]{1,24}"},
  }));
  registry.Add(MovingData({
      .name = "scatter_elements",
      .doc = "x with each update written at its own position, except along the axis, where its "
             "index says. The reduction is none, add, mul, max, min or mean. With none, the last "
             "update "
             "to a position wins and only it has a gradient; with max and min, ties share it.",
      .inputs = {"x", Index("indices"), "updates"},
      .attrs = {{"axis", 0}, {"reduction", "none"}},
      .expand = ScatterElements,
      .samples = {"[3]{1,2,3} int64[3]{1,0,-2} [3]{4,5,6} -> [3]{5,6,3} <- [3]{0,0,1} _ [3]{0,1,1}",
                  "[2,3]{1,2,3,4,5,6} int64[1,2]{1,0} [1,2]{8,9} -> [2,3]{1,9,3,8,5,6}",
                  R"([2]{1,2} int64[2]{1,1} [2]{3,4} reduction="add" -> [2]{1,9})",
                  R"([2]{1,2} int64[4]{1,0,-1,1} [4]{3,5,0,4} reduction="mul" -> [2]{5,0} )"
                  "<- [2]{5,0} _ [4]{0,1,24,0}",
                  R"([2]{1,4} int64[3]{1,1,0} [3]{4,3,2} reduction="max" kink -> [2]{2,4} )"
                  "<- [2]{0,0.5} _ [3]{0.5,0,1}",
                  R"([2]{1,2} int64[2]{1,1} [2]{3,4} reduction="mean" -> [2]{1,3})",
                  R"([2]{1,4} int64[3]{1,1,0} [3]{5,3,2} reduction="min" -> [2]{1,3})",
                  R"([3,2,4] int64[2,5,3]~-2..1 [2,5,3] axis=1 reduction="mul")"},
      .rejects = {{"[3] int64[1]{3} [1]", "index 3"}, {"[3] int64[1]{0} [2]", "one shape"}},
  }));
  registry.Add(MovingData({
      .name = "scatter_nd",
      .doc = "x with slices written at the coordinates that the last axis of the indices holds. "
             "Reductions and repeats are as in scatter_elements.",
      .inputs = {"x", Index("indices"), "updates"},
      .attrs = {{"reduction", "none"}},
      .expand = ScatterNd,
      .samples = {"[2,2]{1,2,3,4} int64[2,1]{1,1} [2,2]{5,6,7,8} -> [2,2]{1,2,7,8} "
                  "<- [2,2]{1,1,0,0} _ [2,2]{0,0,1,1}",
                  R"([2,2]{1,2,3,4} int64[2,2]{0,-1,0,1} [2]{5,6} reduction="add" )"
                  "-> [2,2]{1,13,3,4}",
                  R"([3,2,5] int64[4,2]~0..1 [4,5] reduction="mul")", "[3] int64[0,1] [0]"},
      .rejects = {{"[2,2] int64[1,1]{0} [1,3]", "need shape"},
                  {"[2,2] int64[1,2]{0,2} [1]", "index 2"}},
  }));
  registry.Add(MovingData({
      .name = "tensor_scatter",
      .doc = "A cache with the update written along the axis, for each sample from its write index "
             "on. In circular mode the positions wrap around.",
      .inputs = {"past_cache", "update", Optional(Index("write_indices"))},
      .attrs = {{"axis", -2}, {"mode", "linear"}},
      .expand = TensorScatter,
      .samples = {"[2,3,1]{1,2,3,4,5,6} [2,1,1]{8,9} int64[2]{2,0} -> [2,3,1]{1,2,8,9,5,6}",
                  R"([1,3,1]{1,2,3} [1,2,1]{8,9} int64[1]{2} mode="circular" -> [1,3,1]{9,2,8})",
                  "[2,3,4,2] [2,3,2,2]"},
      .rejects = {{"[1,3,1] [1,2,1] int64[1]{2}", "write index 2"}},
  }));
}

}  // namespace flatgrad::ops
