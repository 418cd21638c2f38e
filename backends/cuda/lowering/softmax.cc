// Softmax and cross-entropy along rows.
#include "ops/primitives/softmax.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/rows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;

void LowerSoftmax(const primitives::Softmax& softmax, Emission& emission) {
  AddRows(emission, softmax.columns, [&](PieceWriter& writer) {
    return Substitute("row.Softmax<$0>($1", softmax.logarithm, emission.Reads(writer, 0));
  });
}

void LowerSoftmaxBp(const primitives::SoftmaxBp& softmax, Emission& emission) {
  AddRows(emission, softmax.columns, [&](PieceWriter& writer) {
    return Substitute("row.SoftmaxBp<$0>($1, $2", softmax.logarithm, emission.Reads(writer, 0),
                      emission.Reads(writer, 1));
  });
}

void LowerCrossEntropy(const primitives::CrossEntropy& /*loss*/, Emission& emission) {
  const auto call = [&](PieceWriter& writer) {
    return Substitute("row.CrossEntropy($0, $1, $2", emission.Reads(writer, 0),
                      emission.Reads(writer, 1),
                      writer.Writes(emission.Output(1), emission.output(1).dtype));
  };
  AddRows(emission, emission.input(0).shape.back(), call, /*one_each=*/true);
}

void LowerCrossEntropyBp(const primitives::CrossEntropyBp& /*loss*/, Emission& emission) {
  AddRows(emission, emission.input(0).shape.back(), [&](PieceWriter& writer) {
    return Substitute("row.CrossEntropyBp($0, $1, $2, $3", emission.Reads(writer, 0),
                      emission.Reads(writer, 1), emission.Reads(writer, 2),
                      emission.Reads(writer, 3));
  });
}

}  // namespace

void AddSoftmaxLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Softmax>({.takes = TakesWideFloats, .lower = LowerSoftmax});
  lowerings.Add<primitives::SoftmaxBp>({.takes = TakesWideFloats, .lower = LowerSoftmaxBp});
  lowerings.Add<primitives::CrossEntropy>({.takes = TakesWideFloats, .lower = LowerCrossEntropy});
  lowerings.Add<primitives::CrossEntropyBp>(
      {.takes = TakesWideFloats, .lower = LowerCrossEntropyBp});
}

}  // namespace flatgrad::cuda
