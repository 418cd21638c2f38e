// Ops that sort the rows of an array into groups by an id, and combine, count or join those.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/joined.h"
#include "ops/language/registry.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

using primitives::Combine;

// The shape of a row: that of x after the axes that it shares with ids.
IntSpan RowShape(Expr x, Expr ids) {
  const IntSpan shape = x.shape();
  Require(ids.rank() <= x.rank() && shape.first(ids.rank()) == IntSpan(ids.shape()), "the indices ",
          ToString(ids), " must have the shape of the first axes of ", ToString(x));
  return shape.subspan(ids.rank());
}

// These two are in the forms of Put.
Expr AsRows(Expr x, Expr ids) {
  return Reshape(x, {1, 1, ids.size(), ElementCount(RowShape(x, ids))});
}
Expr AsPlaces(Expr ids) { return Reshape(AsIndices(ids), {1, 1, ids.size(), 1}); }

// One more than the largest id.
int64_t CountOf(Expr ids) {
  if (ids.size() == 0) return 0;
  const int64_t last = Max(AsIndices(ids), Iota(ids.rank())).ReadInt();
  Require(last < kMaxElements, "the index ", last, " is too large");
  return std::max<int64_t>(last + 1, 0);
}

// The same, which also refuses a negative id, in one pass: without a sign, that is the largest.
int64_t CheckedCountOf(Expr ids, const char* noun) {
  if (ids.size() == 0) return 0;
  const Expr bits = Apply("bitcast", {AsIndices(ids)}, {{"dtype", kUInt64}});
  const int64_t last = Cast(Max(bits, Iota(ids.rank())), kInt64).ReadInt();
  Require(last >= 0 && last < kMaxElements, noun, " ", last, " is out of range");
  return last + 1;
}

Expr Tally(int64_t count, Expr places, DType dtype) {
  return PutOnZeros(count, places, Full(places, {dtype, places.shape()}, 1));
}

double LargestFinite(DType dtype) {
  return dtype == kFloat16    ? 65504
         : dtype == kBFloat16 ? 0x1.FEp127
         : dtype == kFloat32  ? FLT_MAX
                              : DBL_MAX;
}

enum Reduction : uint8_t { kSum, kMean, kRootMean, kProduct, kLargest, kSmallest };

Expr Segments(const Call& call, Reduction reduction) {
  const Expr x = call[0];
  const bool counted = !call.op().attrs.empty();
  const int64_t count = call[2]                      ? call[2].ReadInt()
                        : call.Has("num_of_classes") ? call.Int("num_of_classes")
                                                     : CountOf(call[1]);
  const Shape shape = Joined(Ints{count}, RowShape(x, call[1]));
  Require(count >= 0, "num_of_classes is ", count, ", but must not be negative");
  CheckShape(shape);
  const Expr ids = AsPlaces(call[1]);
  Expr places = CheckedUpTo(counted ? Maximum(ids, 0) : ids, count - 1, "segment id");
  // Rows with a negative id go to a spare segment.
  if (counted) places = Where(ids < 0, static_cast<double>(count), places);
  const int64_t size = count + (counted ? 1 : 0);
  const Expr rows = Widened(AsRows(x, call[1]));
  const auto table = [&](double start) { return FullAlong(rows, 2, size, start); };
  const Expr sizes = Tally(size, places, kInt64);
  Expr y;
  if (reduction == kProduct) {
    y = rows.size() == 0 ? table(1) : Apply("put_product", {table(1), places, rows});
  } else if (reduction > kProduct) {
    const double sign = reduction == kLargest ? -1 : 1;
    const Expr empty = Scalar(x, counted ? sign * LargestFinite(x.dtype()) : 0);
    const Expr start = Where(sizes > 0, sign * HUGE_VAL, Widened(empty));
    y = Put(BroadcastTo(start, table(0).shape()), places, rows,
            reduction == kLargest ? Combine::kMaximum : Combine::kMinimum);
  } else {
    y = PutOnZeros(size, places, rows);
    const Expr divisor = Cast(Maximum(sizes, 1), y.dtype());
    if (reduction != kSum) y = y / (reduction == kMean ? divisor : Sqrt(divisor));
  }
  return Cast(Reshape(Slice(y, 2, 0, count), shape), x.dtype());
}

template <Reduction kReduction>
Expr SegmentsBy(const Call& call) {
  return Segments(call, kReduction);
}

Exprs Partition(const Call& call) {
  const int64_t count = call.Has("num_partition") ? call.Int("num_partition") : call.output_count();
  Require(count == call.output_count(), "num_partition is ", count, ", but the node lists ",
          call.output_count(), " pieces");
  const Expr rows = Reshape(call[0], Joined(Ints{call[1].size()}, RowShape(call[0], call[1])));
  const Expr ids = CheckedUpTo(AsPlaces(call[1]), count - 1, "partition");
  const Ints sizes = Tally(count, ids, kInt64).ReadInts();
  const Expr order = Reshape(RankLines(ids, ids.size(), /*largest=*/false), {ids.size()});
  return Split(Gather(rows, order, 0), 0, sizes);
}

Expr Stitch(const Call& call) {
  const size_t count = call.inputs().size() / 2;
  Require(call.inputs().size() % 2 == 0, "there must be as many arrays of data as of indices");
  const IntSpan row = RowShape(call[count], call[0]);
  Exprs places;
  Exprs rows;
  for (size_t piece = 0; piece < count; ++piece) {
    const Expr indices = call[piece];
    const Expr data = call[count + piece];
    Require(IsInteger(indices.dtype()), "input ", piece, " must hold indices, but is ",
            ToString(indices));
    Require(RowShape(data, indices) == row, "the rows of ", ToString(data), " must have shape ",
            ToString(row), ", like those of the first data");
    places.push_back(AsPlaces(indices));
    rows.push_back(AsRows(data, indices));
  }
  const Expr all = Concat(places, 2);
  const int64_t size = CheckedCountOf(all, "index");
  return Reshape(PlaceOnZeros(size, all, Concat(rows, 2)), Joined(Ints{size}, row));
}

// How often each place occurs, or the sum of its weights. As in TensorFlow, empty weights are ones.
Expr Counts(int64_t size, Expr places, Expr weights) {
  CheckShape({size});
  if (!weights || weights.size() == 0)
    return Tally(size, places, weights ? weights.dtype() : kInt64);
  Require(weights.size() == places.size(), "there are ", weights.size(), " weights for ",
          places.size(), " elements");
  return PutOnZeros(size, places, Reshape(weights, places.shape()));
}

Expr BinCount(const Call& call) {
  const auto length = [&](size_t index, const char* name) {
    return std::clamp<int64_t>(call[index] ? call[index].ReadInt() : call.Int(name), 0,
                               kMaxElements);
  };
  const int64_t least = length(2, "min_length");
  const int64_t most = call[3] || call.Has("max_length") ? length(3, "max_length") : kMaxElements;
  if (most == kMaxElements) {
    const int64_t size = std::max(CheckedCountOf(call[0], "value"), least);
    return Reshape(Counts(size, AsPlaces(call[0]), call[1]), {size});
  }
  const int64_t size = least >= most ? most : std::clamp(CountOf(call[0]), least, most);
  const Expr places = Minimum(AsPlaces(call[0]), static_cast<double>(size));
  const Expr counts = Counts(size + 1, CheckedUpTo(places, size, "value"), call[1]);
  return Reshape(Slice(counts, 2, 0, size), {size});
}

Expr ConfusionMatrix(const Call& call) {
  Require(call[0].size() == call[1].size(), "there are ", call[0].size(), " labels for ",
          call[1].size(), " predictions");
  const int64_t classes = call.Has("num_classes") ? call.Int("num_classes")
                                                  : std::max(CountOf(call[0]), CountOf(call[1]));
  CheckShape({classes, classes});
  // Checking only the extremes saves a copy of each operand.
  Exprs stride = {IntConstant(call[0], classes)};
  for (size_t index = 0; index < 2 && call[0].size() > 0; ++index) {
    const Expr ids = AsPlaces(call[index]);
    stride.push_back(CheckedUpTo(Concat({Min(ids, {2}), Max(ids, {2})}, 0), classes - 1,
                                 index == 0 ? "label" : "prediction"));
  }
  const Expr places = AsPlaces(call[0]) * (stride.size() > 1 ? Apply("after", stride) : stride[0]) +
                      AsPlaces(call[1]);
  return Reshape(Counts(classes * classes, places, call[2]), {classes, classes});
}

struct SegmentOp {
  const char* name;
  Expr (*expand)(const Call&);
  const char* doc;
  const char* sample;
};

constexpr SegmentOp kSegmentOps[] = {
    {"segment_sum", SegmentsBy<kSum>,
     "The sum of the rows of x that share an id, for each id from 0 to the largest. The ids have "
     "the shape of x's first axes. An empty segment gives 0.",
     "[3]{1,2,4} int32[3]{0,0,2} -> [3]{3,0,4}"},
    {"segment_mean", SegmentsBy<kMean>, "segment_sum with the mean. Integers round toward 0.",
     "[3]{1,3,4} int32[3]{0,0,2} -> [3]{2,0,4}"},
    {"segment_prod", SegmentsBy<kProduct>,
     "segment_sum with the product, which is 1 for an empty segment.",
     "[3]{0,3,4} int32[3]{0,0,2} -> [3]{0,1,4} <- [3]{3,0,1}"},
    {"segment_max", SegmentsBy<kLargest>, "segment_sum with the maximum. Ties share the gradient.",
     "[3]{3,3,4} int32[3]{0,0,2} kink -> [3]{3,0,4} <- [3]{0.5,0.5,1}"},
    {"segment_min", SegmentsBy<kSmallest>, "segment_sum with the minimum. Ties share the gradient.",
     "[3]{1,3,4} int32[3]{0,0,2} -> [3]{1,0,4}"},
    {"unsorted_segment_sum", SegmentsBy<kSum>,
     "segment_sum with num_of_classes rows. A row whose id is negative is left out.",
     "[4]{1,2,4,8} int32[4]{1,0,1,-1} num_of_classes=3 -> [3]{2,5,0}"},
    {"unsorted_segment_mean", SegmentsBy<kMean>, "unsorted_segment_sum with the mean.",
     "[3]{1,2,5} int32[3]{1,0,1} int32[]{3} -> [3]{2,3,0}"},
    {"unsorted_segment_sqrt_n", SegmentsBy<kRootMean>,
     "unsorted_segment_sum over the root of each segment's count.",
     "[2,2]{1,2,3,4} int32[2,2]{1,1,1,1} num_of_classes=2 -> [2]{0,5}"},
    {"unsorted_segment_prod", SegmentsBy<kProduct>, "unsorted_segment_sum with the product.",
     "[3]{3,2,5} int32[3]{1,0,1} num_of_classes=3 -> [3]{2,15,1}"},
    {"unsorted_segment_max", SegmentsBy<kLargest>,
     "unsorted_segment_sum with the maximum. An empty one is the dtype's lowest finite number.",
     "float16[2]{3,2} int32[2]{1,1} num_of_classes=2 -> float16[2]{-65504,3}"},
    {"unsorted_segment_min", SegmentsBy<kSmallest>,
     "unsorted_segment_sum with the minimum. An empty one is the dtype's highest finite number.",
     "int8[2]{3,2} int32[2]{1,1} num_of_classes=2 -> int8[2]{127,2}"},
};

}  // namespace

void AddSegmentsOps(OpRegistry& registry) {
  for (const SegmentOp& row : kSegmentOps) {
    Op op = {.name = row.name,
             .doc = row.doc,
             .inputs = {"x", Index("ids")},
             .dtypes = row.expand == SegmentsBy<kRootMean> ? kFloats : kNumbers,
             .moves_data = true,  // An empty extreme must see the dtype as it is.
             .expand = row.expand,
             .samples = {row.sample, "[5,3] int64[5]{0,0,1,1,1}", "[0,2] int32[0]"},
             .rejects = {{"[3] int32[2]{0,1}", "first axes"}}};
    if (op.name.starts_with("unsorted")) {
      op.inputs.push_back(Optional(Index("num_of_classes")));
      op.attrs = {OptionalAttr("num_of_classes", AttrType::kInt)};
      op.rejects.push_back({"[1] int32[1]{2} num_of_classes=2", "segment id 2"});
    }
    registry.Add(std::move(op));
  }
  registry.Add(MovingData({
      .name = "dynamic_partition",
      .doc = "Piece i stacks, in order, the rows of x whose id is i. The ids have the shape of x's "
             "first axes.",
      .inputs = {"x", Index("ids")},
      .outputs = {Many("pieces")},
      .attrs = {OptionalAttr("num_partition", AttrType::kInt)},
      .expand = Partition,
      .samples = {"[3]{1,2,3} int32[3]{2,0,2} num_partition=3 -> [1]{2} [0]{} [2]{1,3}",
                  "[2,2,3] int32[2,2]{1,0,0,1} outputs:2"},
      .rejects = {{"[1] int32[1]{1}", "partition 1"}},
  }));
  registry.Add(MovingData({
      .name = "dynamic_stitch",
      .doc = "Takes some arrays of indices, and then as many of data. Each row of data goes where "
             "its index says. The last write to a row wins, and only it has a gradient. A row that "
             "nothing writes is 0.",
      .inputs = {Many(Untyped("indices_and_data"))},
      .expand = Stitch,
      .samples = {"int32[2]{3,0} int32[]{0} [2]{1,2} []{5} -> [4]{5,0,0,1} <- _ _ [2]{1,0} []{1}"},
      .rejects = {{"int32[1]{0} int32[1]{0} [1]", "as many"}},
  }));
  registry.Add({
      .name = "bincount",
      .doc = "How often each number from 0 occurs in x, as int64, or the sum of its weights. "
             "Numbers from max_length on are left out.",
      .inputs = {Index("x"), Optional("weights"), Optional(Index("min_length")),
                 Optional(Index("max_length"))},
      .attrs = {{"min_length", 0}, OptionalAttr("max_length", AttrType::kInt)},
      .dtypes = kNumbers,
      .expand = BinCount,
      .samples = {"int32[3]{2,0,2} [3]{1,2,4} min_length=4 max_length=4 -> [4]{2,0,5,0}",
                  "int32[3]{1,7,1} max_length=3 -> int64[3]{0,2,0}"},
      .rejects = {{"int32[2]{1,-1}", "value -1"}},
  });
  registry.Add({
      .name = "confusion_matrix",
      .doc = "bincount for pairs, with a row for each label and a column for each prediction.",
      .inputs = {Index("labels"), Index("predictions"), Optional("weights")},
      .attrs = {OptionalAttr("num_classes", AttrType::kInt)},
      .dtypes = kNumbers,
      .expand = ConfusionMatrix,
      .samples = {"int32[3]{0,1,0} int32[3]{1,1,1} [3]{1,2,4} num_classes=2 -> [2,2]{0,5,0,2}",
                  "int32[2]{1,1} int32[2]{0,0} -> int64[2,2]{0,0,2,0}"},
      .rejects = {{"int32[1]{2} int32[1]{0} num_classes=2", "label 2"}},
  });
}

}  // namespace flatgrad::ops
