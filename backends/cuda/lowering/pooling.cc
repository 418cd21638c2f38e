// Pooling, in whichever of the two layouts its images have.
#include "ops/primitives/pooling.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/windows.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using primitives::Pooling;

// Its operands and results are [batch, channels, axes...].
struct PlanarPooling {
  Pooling plain;

  const char* name() const { return plain.name(); }
  Attrs Parameters() const { return plain.Parameters(); }
  ops::Types Infer(ops::TypeSpan inputs) const {
    const Ints order = ChannelsFirst(inputs[0].shape.size());
    ops::Types types =
        plain.Infer({{inputs[0].dtype, Permuted(inputs[0].shape, InversePermutation(order))}});
    for (TensorType& type : types) type.shape = Permuted(type.shape, order);
    return types;
  }
};

bool Takes(const Pooling& pooling, DType /*dtype*/) {
  return IsNarrow(pooling.window) && pooling.window.outputs() > 0;
}

Ids Rewrite(const Pooling& pooling, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  if (!LiesChannelsFirst(builder.LayoutOf(inputs.back())))
    return builder.Add(pooling, builder.Dense(inputs));
  const Ints order = ChannelsFirst(builder.TypeOf(inputs[0]).shape.size());
  for (Id& input : inputs) input = builder.Dense(builder.Transpose(input, order));
  Ids results = builder.Add(PlanarPooling{pooling}, inputs);
  for (Id& result : results) result = builder.Transpose(result, InversePermutation(order));
  return results;
}

void Lower(const Pooling& pooling, bool channels_first, Emission& emission) {
  const Shape& shape = emission.input(0).shape;
  const int64_t channels = channels_first ? shape[1] : shape.back();
  const size_t rank = shape.size() - 2;
  const DType winner = primitives::WinnerDType(emission.input(0).dtype);
  emission.AddMap(1, [&](PieceWriter& writer) {
    std::optional<Place> winners = emission.Input(1);
    if (pooling.step == Pooling::kMax && emission.wanted(1)) winners = emission.Output(1);
    constexpr const char* kCalls[] = {"Max", "Sum<true>", "Pick", "Sum<false>", "Sum<false>"};
    return absl::Substitute(
        "const Pooling$0 pooling = {$1, $2, $3};\nreturn {pooling.$4(at, $5, $6)};",
        WindowParameters(rank, channels_first), WindowText(writer, pooling.window, rank),
        ImagesText(writer, channels, pooling.window.inputs()),
        ImagesText(writer, channels, pooling.window.outputs()), kCalls[pooling.step],
        emission.Reads(writer, 0),
        pooling.step == Pooling::kMax ? writer.Writes(winners, winner)
                                      : writer.Reads(winners, winner));
  });
}

}  // namespace

void AddPoolingLowerings(Lowerings& lowerings) {
  lowerings.Add<Pooling>({Takes, Rewrite, [](const Pooling& pooling, Emission& emission) {
                            Lower(pooling, false, emission);
                          }});
  lowerings.Add<PlanarPooling>({.lower = [](const PlanarPooling& planar, Emission& emission) {
    Lower(planar.plain, true, emission);
  }});
}

}  // namespace flatgrad::cuda
