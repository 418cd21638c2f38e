// Joining tensors along an axis, and cutting them apart.
#include <algorithm>

#include "base/memory.h"
#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

// The pieces that take part. Beside one that has elements, an empty one may have any shape.
Exprs Joined(ExprSpan pieces) {
  Exprs filled;
  std::ranges::copy_if(pieces, std::back_inserter(filled), [](Expr x) { return x.size() > 0; });
  return filled.empty() ? Exprs(pieces.begin(), pieces.end()) : filled;
}

Expr ConcatOp(const Call& call) {
  const Exprs pieces = Joined(call.inputs());
  const int axis = pieces[0].Axis(call.Int("axis"));
  for (const Expr piece : pieces) {
    Shape expected = pieces[0].shape();
    if (piece.rank() == pieces[0].rank()) expected[axis] = piece.dim(axis);
    if (piece.shape() != expected) {
      Refuse("cannot join ", ToString(pieces[0]), " with ", ToString(piece), " along axis ", axis,
             ". Their shapes must agree on every other axis.");
    }
  }
  return EmitConcat(pieces, axis);
}

Exprs ConcatBp(const Backward& b) {
  const int64_t axis = b.Int("axis");
  Exprs gradients;
  int64_t start = 0;
  for (const Expr piece : b.inputs()) {
    const int64_t size = piece.size() > 0 ? piece.dim(axis) : 0;
    gradients.push_back(size > 0 ? Slice(b.upstream(), axis, start, size) : Expr());
    start += size;
  }
  return gradients;
}

Exprs SplitOp(const Call& call) {
  const Expr x = call[0];
  const int axis = x.Axis(call.Int("axis"));
  const int64_t total = x.dim(axis);
  Ints sizes = call.IntsFrom(1, "sizes").value_or(Ints{});
  if (sizes.empty()) {
    const int64_t each = DivideRoundingUp(total, call.output_count());
    for (int piece = 0; piece < call.output_count(); ++piece) {
      sizes.push_back(std::clamp<int64_t>(total - piece * each, 0, each));
    }
  }
  Exprs pieces;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > total - start) break;
    pieces.push_back(EmitSlice(x, axis, start, size, 1));
    start += size;
  }
  if (pieces.size() != sizes.size() || start != total) {
    Refuse("sizes ", ToString(sizes), " do not add up to axis ", axis, " of ", ToString(x));
  }
  return pieces;
}

Exprs SplitBp(const Backward& b) {
  const std::optional<Ints> sizes = b.IntsFrom(1, "sizes");
  const size_t count = sizes && !sizes->empty() ? sizes->size() : b.output_count();
  Exprs upstreams;
  for (size_t piece = 0; piece < count; ++piece) upstreams.push_back(b.upstream(piece));
  return {Concat(upstreams, b.Int("axis"))};
}

Expr Stack(const Call& call) {
  Exprs pieces;
  for (const Expr x : call.inputs()) pieces.push_back(ExpandDims(x, call.Int("axis")));
  return Concat(pieces, call.Int("axis"));
}

Exprs Unstack(const Call& call) {
  const int64_t axis = call.Int("axis");
  Require(call[0].dim(axis) == call.output_count(), "axis ", axis, " of ", ToString(call[0]),
          " does not have one element for each of the ", call.output_count(), " outputs");
  Exprs pieces = Split(call[0], axis, Ints(call.output_count(), 1));
  for (Expr& piece : pieces) piece = Squeeze(piece, axis);
  return pieces;
}

}  // namespace

void AddJoinsOps(OpRegistry& registry) {
  registry.Add(MovingData({
      .name = "concat",
      .synonyms = {"concat_v2", "concatv2", "ParallelConcat"},
      .doc = "Joins the inputs along an axis that they have. An empty one adds nothing, whatever "
             "its shape.",
      .kind = OpKind::kJoin,
      .inputs = {Many("x")},
      .attrs = {{"axis", 0}},
      .expand = ConcatOp,
      .bp = ConcatBp,
      .samples = {"[2,1]{1,2} [2,2]{3,4,5,6} axis=-1 -> [2,3]{1,3,4,2,5,6}", "[2,3] [0,3] [17,3]",
                  "[2,16,2] [2,3,2] axis=1", "[0] [1,2]{1,2} [0,0] axis=1 -> [1,2]{1,2}"},
      .rejects = {{"[2,3] [2,4]", "cannot join"}},
  }));
  registry.Add(MovingData({
      .name = "split",
      .doc = "Cuts x along an axis into the given sizes, or else into one equal piece for each "
             "output, of which the last may be shorter.",
      .kind = OpKind::kCut,
      .inputs = {"x", Optional(Index("sizes"))},
      .outputs = {Many("pieces")},
      .attrs = {{"axis", 0}, OptionalAttr("sizes", AttrType::kInts)},
      .expand = SplitOp,
      .bp = SplitBp,
      .samples = {"[5]{1,2,3,4,5} outputs:2 -> [3]{1,2,3} [2]{4,5}",
                  "[2,7] int64[3]{2,0,5} axis=1 outputs:3"},
      .rejects = {{"[5] sizes=[2,2] outputs:2", "do not add up"}},
  }));
  registry.Add(MovingData({
      .name = "stack",
      .synonyms = {"pack", "Pack"},
      .doc = "Joins inputs of one shape along a new axis.",
      .kind = OpKind::kJoin,
      .inputs = {Many("x")},
      .attrs = {{"axis", 0}},
      .expand = Stack,
      .samples = {"[2]{1,2} [2]{3,4} axis=-1 -> [2,2]{1,3,2,4}", "[] [] []"},
  }));
  registry.Add(MovingData({
      .name = "unstack",
      .synonyms = {"unpack"},
      .doc = "One output for each position along an axis, which goes away.",
      .inputs = {"x"},
      .outputs = {Many("pieces")},
      .attrs = {{"axis", 0}},
      .expand = Unstack,
      .samples = {"[2,2]{1,2,3,4} axis=1 outputs:2 -> [2]{1,3} [2]{2,4}"},
  }));
}

}  // namespace flatgrad::ops
