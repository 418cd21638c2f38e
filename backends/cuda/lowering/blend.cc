// Weighted sums of a table's rows, and their gradients.
#include "ops/primitives/blend.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/lowering/lowerings.h"
#include "ops/primitives/indexed.h"

namespace flatgrad::cuda {
namespace {

using primitives::Blend;
using primitives::BlendPart;

// The table's gradient adds each tap's term in its place, which for a tap outside is one row more.
Ids Rewrite(const Blend& blend, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  if (blend.part != BlendPart::kTable) return builder.Add(blend, builder.Dense(inputs));
  const primitives::Blending x = blend.SizesOf(builder.program().TypesOf(inputs));
  const Id last = builder.Constant(Tensor::FromInts({kUInt64, {}}, {x.size}));
  const Id places = rewriter.Cast(
      rewriter.Element(ops::ElementOp::kMinimum, rewriter.Cast(inputs[0], kUInt64), last), kInt64);
  const Id rows = builder.Broadcast(builder.Reshape(inputs[2], {x.batch, x.count, 1, x.width}),
                                    {x.batch, x.count, x.taps, x.width});
  const Id terms = rewriter.Element(ops::ElementOp::kMultiply, rows,
                                    builder.Reshape(inputs[1], {x.batch, x.count, x.taps, 1}));
  const Id table =
      builder.Apply(ops::Primitive::Of(primitives::Put{primitives::Combine::kAdd, x.size + 1}),
                    {builder.Reshape(places, {x.batch, 1, x.count * x.taps, 1}),
                     builder.Reshape(terms, {x.batch, 1, x.count * x.taps, x.width})})[0];
  return {builder.Reshape(builder.Slice(table, 2, 0, x.size), {x.batch, x.size, x.width})};
}

// An element of the rows sums over its taps, and a weight's gradient over the width.
constexpr char kSum[] = R"(
const Index taps = $0, width = $1, size = $2, own = $3.Peel(at), first = $4.Into(at) * size;
Pack<$5, 1> sum = {};
for (Index other = 0; other < ($6 ? taps : width); ++other) {
  const Index tap = at * taps + ($6 ? other : own), column = $6 ? own : other;
  const Int64 entry = $7[tap];
  if (entry >= 0 && entry < size) sum.at[0] += $8[(first + Index(entry)) * width + column] * $9[$6 ? tap : at * width + column];
}
return sum;)";

void Lower(const Blend& blend, Emission& emission) {
  const primitives::Blending x =
      blend.SizesOf({emission.input(0), emission.input(1), emission.input(2)});
  emission.AddMap(1, [&](PieceWriter& writer) {
    return absl::Substitute(kSum, writer.Size(x.taps), writer.Size(x.width), writer.Size(x.size),
                            writer.By(emission.output(0).shape[2]), writer.By(x.count),
                            TypeName(x.dtype), blend.part == BlendPart::kRows,
                            emission.Reads(writer, 0), emission.Reads(writer, 1),
                            emission.Reads(writer, 2));
  });
}

}  // namespace

void AddBlendLowerings(Lowerings& lowerings) {
  lowerings.Add<Blend>({.rewrite = Rewrite, .lower = Lower});
}

}  // namespace flatgrad::cuda
