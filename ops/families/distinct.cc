// The distinct elements or slices of a tensor, and counts of n-grams.
#include <algorithm>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "ops/primitives/order.h"
#include "ops/support/indexing.h"
#include "ops/support/search.h"

namespace flatgrad::ops {
namespace {

// x in float64 or int64, in the same order.
Expr SortKeys(Expr x) {
  if (IsFloat(x.dtype())) return Cast(x, kFloat64);
  if (x.dtype() != kUInt64) return Cast(x, kInt64);
  return Cast(x + Scalar(x, 0x1p63), kInt64);
}

Expr Ascending(Expr values) {
  return Reshape(RankLines(AroundAxis(values, 0), values.size(), /*largest=*/false), {-1});
}

// As in a dictionary. A few columns are sorted one after another, from the last on.
Expr OrderOfRows(Expr rows) {
  constexpr int64_t kFewColumns = 4;  // Each takes about a tenth of the time of comparing rows.
  if (rows.dim(1) > kFewColumns)
    return Emit(primitives::OrderRows(), {SortKeys(StopGradient(rows))})[0];
  Expr order;
  for (int64_t index = rows.dim(1); index-- > 0;) {
    const Expr column = Squeeze(Slice(rows, 1, index, 1), 1);
    order = order ? Gather(order, Ascending(Gather(column, order, 0)), 0) : Ascending(column);
  }
  return order ? order : Arange(rows, rows.dim(0));
}

// result[places[i]] = values[i], for places that are a permutation.
Expr Placed(Expr values, Expr places) {
  return Reshape(PlaceOnZeros(places.size(), AroundAxis(places, 0), AroundAxis(values, 0)), {-1});
}

Exprs Unique(const Call& call) {
  const Expr x = call.Has("axis") ? call[0] : Reshape(call[0], {call[0].size()});
  const int axis = call.Has("axis") ? x.Axis(call.Int("axis")) : 0;
  const int64_t count = x.dim(axis);
  const Expr none = Full(x, {kInt64, {0}}, 0);
  if (count == 0) return {x, none, none, none};
  const Expr rows = Reshape(MoveAxis(x, axis, 0), {count, x.size() / count});
  const Expr order = OrderOfRows(rows);
  const Expr sorted = Gather(rows, order, 0);
  const Expr differs = NotEqual(Slice(sorted, 0, 1, count - 1), Slice(sorted, 0, 0, count - 1));
  const Expr starts_run =
      Concat({Full(x, {kBool, {1}}, 1), Apply("reduce_any", {differs}, {{"axes", 1}})}, 0);
  const Expr starts = Squeeze(Apply("nonzero", {starts_run}), 0);
  const Expr ends = Concat({Slice(starts, 0, 1, starts.size() - 1), IntsConstant(x, {count})}, 0);
  Expr firsts = Gather(order, starts, 0);
  Expr runs = Placed(Apply("cumsum", {Cast(starts_run, kInt64)}) - 1, order);
  Expr counts = ends - starts;
  if (!call.Bool("sorted")) {
    const Expr by_first = Ascending(firsts);
    firsts = Gather(firsts, by_first, 0);
    runs = Gather(Placed(Arange(x, by_first.size()), by_first), runs, 0);
    counts = Gather(counts, by_first, 0);
  }
  return {Gather(x, firsts, axis), firsts, runs, counts};
}

// Which n-gram of the pool [count, n] each one in the rows of tokens is, or else `count`. A prefix
// and a token go by the last n-gram that has them, so a longer prefix is a pair of those numbers.
Expr FindNgrams(Expr rows, Expr pool, int64_t most_skipped) {
  const int64_t n = pool.dim(1);
  const int64_t length = rows.dim(1);
  const auto base = static_cast<double>(pool.dim(0) + 1);
  Expr known;
  Expr found;
  for (int64_t place = 0; place < n; ++place) {
    const Expr keys = Squeeze(Slice(pool, 1, place, 1), 1);
    const Expr everywhere = FindKeys(keys, rows);
    Exprs pieces;
    for (int64_t step = 1; step - 1 <= (n == 1 ? 0 : most_skipped) && (n - 1) * step < length;
         ++step) {
      pieces.push_back(Slice(everywhere, 1, place * step, length - (n - 1) * step));
    }
    if (pieces.empty()) return Full(rows, {kInt64, {rows.dim(0), 0}}, 0);
    if (place == 0) {
      known = FindKeys(keys, keys);
      found = Concat(pieces, 1);
      continue;
    }
    const Expr pairs = known * base + FindKeys(keys, keys);
    known = FindKeys(pairs, pairs);
    found = FindKeys(pairs, found * base + Concat(pieces, 1));
  }
  return found;
}

Expr TfIdf(const Call& call) {
  const Expr x = AsIndices(call[0]);
  Require(x.rank() == 1 || x.rank() == 2, "x must be [rows, tokens], but is ", ToString(call[0]));
  const Expr rows = WithRank(x, 2);
  const Expr columns = CheckedUpTo(call[2], kMaxElements, "column");
  const int64_t width = columns.size() == 0 ? 0 : Max(columns, {0}).ReadInt() + 1;
  Ints bounds = call.IntList("ngram_counts");
  bounds.push_back(call[1].size());
  Require(std::ranges::is_sorted(bounds) && bounds[0] >= 0,
          "ngram_counts must ascend within the pool");
  Exprs hits = {Full(x, {kInt64, {rows.dim(0), 0}}, 0)};  // Columns, or -1 where there is none.
  for (int64_t n = 1, first = 0; n < std::ssize(bounds); ++n) {
    const int64_t count = (bounds[n] - bounds[n - 1]) / n;
    if (count > 0 && n >= call.Int("min_gram_length") && n <= call.Int("max_gram_length")) {
      const Expr pool = Reshape(Slice(AsIndices(call[1]), 0, bounds[n - 1], count * n), {count, n});
      hits.push_back(Gather(Concat({Slice(columns, 0, first, count), IntsConstant(x, {-1})}, 0),
                            FindNgrams(rows, pool, call.Int("max_skip_count")), 0));
    }
    first += count;
  }
  const Expr places = LineByLine(Concat(hits, 1), 1);
  Expr counts =
      Reshape(PutOnZeros(width, places, Cast(places >= 0, kFloat32)), {rows.dim(0), width});
  const int mode = call.Choice("mode", {"TF", "IDF", "TFIDF"});
  if (mode == 1) counts = Minimum(counts, 1);
  if (mode != 0 && call[3]) counts = counts * Cast(call[3], kFloat32);
  return x.rank() == 1 ? Squeeze(counts, 0) : counts;
}

}  // namespace

void AddDistinctOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "unique",
      .doc = "The distinct elements, or slices along an axis, ascending if sorted and otherwise as "
             "they first occur. Then, in int64, where each first occurs, which of them each of "
             "x's is, and how often each occurs. NaNs are all distinct and sort last. The first "
             "occurrence gets the gradient.",
      .kind = OpKind::kSelection,
      .inputs = {"x"},
      .outputs = {"y", Optional("indices"), Optional("inverse_indices"), Optional("counts")},
      .attrs = {OptionalAttr("axis", AttrType::kInt), {"sorted", true}},
      .expand = Unique,
      .samples = {"[5]{3,1,3,2,1} kink -> [3]{1,2,3} int64[3]{1,3,0} int64[5]{2,0,2,1,0} "
                  "int64[3]{2,1,2} <- [5]{1,1,0,1,0}",
                  "[2,2]{3,1,3,2} sorted=false kink -> [3]{3,1,2} int64[3]{0,1,3} "
                  "int64[4]{0,1,0,2} int64[3]{2,1,1}",
                  "[2,3]{1,1,1,1,0,1} axis=1 kink -> [2,2]{1,1,0,1}",
                  "[3]{nan,inf,nan} kink -> [3]{inf,nan,nan}",
                  "[3,5]{1,1,1,1,2,1,1,1,1,0,1,1,1,1,2} axis=0 kink -> [2,5]{1,1,1,1,0,1,1,1,1,2}",
                  "[2,3]", "[0]", "[2,0] axis=0"},
  }));
  registry.Add({
      .name = "tf_idf",
      .doc = "ONNX's TfIdfVectorizer for integer tokens: how often each n-gram of the pool occurs "
             "in each row, in float32 and in the n-gram's column. Those of length n start at "
             "ngram_counts[n - 1]. Mode TFIDF weights the columns, and IDF also counts at most 1.",
      .inputs = {Index("x"), Index("pool"), Index("columns"), Optional(Untyped("weights"))},
      .attrs = {RequiredAttr("ngram_counts", AttrType::kInts),
                {"min_gram_length", 1},
                {"max_gram_length", 1},
                {"max_skip_count", 0},
                {"mode", "TF"}},
      .no_gradient = true,
      .expand = TfIdf,
      .samples = {"int32[4]{1,2,1,2} int64[3]{2,1,1} int64[2]{1,0} ngram_counts=[0,1] "
                  "max_gram_length=2 max_skip_count=1 -> float32[2]{1,2}",
                  R"(int64[2,2]{5,5,6,7} int64[2]{5,6} int64[2]{0,1} [2]{3,4} mode="IDF" )"
                  "ngram_counts=[0] -> float32[2,2]{3,0,0,4}",
                  "int64[8]{1,2,3,1,2,4,1,2} int64[9]{1,2,3,1,2,4,2,2,3} int64[3]{2,0,1} "
                  "ngram_counts=[0,0,0] min_gram_length=3 max_gram_length=3 -> float32[3]{1,0,1}"},
      .rejects = {{"int64[1]{0} int64[1]{0} int64[1]{0} ngram_counts=[2]", "ascend"}},
  });
}

}  // namespace flatgrad::ops
