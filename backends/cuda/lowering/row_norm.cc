// Layer and RMS normalisation.
#include "ops/primitives/row_norm.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using ops::ElementOp;
using primitives::RowNorm;
using primitives::RowNormBp;

void LowerNorm(const RowNorm& norm, Emission& emission) {
  AddRows(emission, norm.columns, [&](PieceWriter& writer) {
    return absl::Substitute("row.Norm<$0>($1, $2, $3, $4, $5", norm.centred,
                            emission.Reads(writer, 0), emission.Reads(writer, 1),
                            emission.Reads(writer, 2), writer.Number(norm.epsilon, kFloat64),
                            writer.Writes(emission.Output(1), emission.output(1).dtype));
  });
}

// The kernel gives only the rows' gradient. Those of the scale and the bias run down the columns,
// and are a region beside it.
Ids RewritePartner(const RowNormBp& partner, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  inputs = builder.Dense(std::move(inputs));
  Ids results = builder.Add(partner, inputs);
  if (results.size() == 1) return results;
  const Shape rows = {builder.TypeOf(inputs[1]).shape[0], partner.forward.columns};
  Id normalised = builder.Reshape(inputs[0], rows);
  for (int moment = partner.forward.centred ? 0 : 2; moment < 3; ++moment) {
    normalised = rewriter.Element(moment < 2 ? ElementOp::kSubtract : ElementOp::kMultiply,
                                  normalised, builder.Slice(inputs[1], 1, moment, 1));
  }
  const Id upstream = builder.Reshape(inputs[2], rows);
  const auto sum = [&](Id terms) {
    return builder.Reshape(builder.Reduce(ops::ReduceOp::kSum, terms, {0}),
                           builder.TypeOf(inputs[3]).shape);
  };
  return {results[0], sum(rewriter.Element(ElementOp::kChain, upstream, normalised)),
          sum(upstream)};
}

void LowerPartner(const RowNormBp& partner, Emission& emission) {
  AddRows(emission, partner.forward.columns, [&](PieceWriter& writer) {
    return absl::Substitute("row.NormBp<$0>($1, $2, $3, $4", partner.forward.centred,
                            emission.Reads(writer, 0), emission.Reads(writer, 1),
                            emission.Reads(writer, 2), emission.Reads(writer, 3));
  });
}

}  // namespace

void AddRowNormLowerings(Lowerings& lowerings) {
  lowerings.Add<RowNorm>({.takes = TakesWideFloats, .lower = LowerNorm});
  lowerings.Add<RowNormBp>({TakesWideFloats, RewritePartner, LowerPartner});
}

}  // namespace flatgrad::cuda
