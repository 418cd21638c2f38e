// Convolutions: large ones by cuDNN, and the rest as tiles of a product or element by element.
#include "ops/primitives/convolution.h"

#include "absl/strings/substitute.h"
#include "backends/cuda/code/tiles.h"
#include "backends/cuda/code/windows.h"
#include "backends/cuda/libraries/cudnn.h"
#include "backends/cuda/lowering/lowerings.h"

namespace flatgrad::cuda {
namespace {

using absl::Substitute;
using primitives::ConvPass;
using primitives::ConvShape;

// Its operands and its result are shaped as they lie: [batch or filters, channels, axes...], or
// with the channels last. The result has the operands' dtype.
struct GpuConvolution {
  primitives::Convolution plain;
  bool channels_first;
  bool is_large;

  const char* name() const { return plain.name(); }
  Attrs Parameters() const {
    Attrs parameters = plain.Parameters();
    parameters.Set("channels_first", channels_first);
    parameters.Set("library", is_large);
    return parameters;
  }
  double Flops(ops::TypeSpan inputs) const { return plain.Flops(inputs); }
  ops::Types Infer(ops::TypeSpan inputs) const {
    TensorType type = plain.Infer(inputs)[0];
    const Ints order = ChannelsFirst(type.shape.size());
    const bool is_first = plain.pass == ConvPass::kWeightGradient;
    if (is_first != channels_first)
      type.shape = Permuted(type.shape, is_first ? InversePermutation(order) : order);
    return {type};
  }
};

// As in a depthwise layer. Such a pass is bound by memory, and a tile would be mostly empty.
bool IsThin(const primitives::Convolution& convolution) {
  return convolution.pass != ConvPass::kWeightGradient &&
         convolution.shape.in_channels * convolution.shape.out_channels <= 4;
}

bool Takes(const primitives::Convolution& convolution, DType /*dtype*/) {
  return IsNarrow(convolution.shape.window);
}

// cuDNN is fastest with channels first in float32, and last on tensor cores.
Ids Rewrite(const primitives::Convolution& plain, Ids inputs, const Rewriter& rewriter) {
  runtime::ProgramBuilder& builder = rewriter.builder;
  const Settings& settings = rewriter.settings;
  const DType dtype = builder.TypeOf(inputs[0]).dtype;
  const GpuConvolution own = {
      plain, !settings.rounds_to_tf32(dtype) && !settings.rounds_to_bfloat16(dtype),
      IsFloat(dtype) && !IsThin(plain) &&
          plain.shape.flops() >= settings.Lowered(settings.library_convolution_flops, dtype)};
  const Ints to_first = ChannelsFirst(builder.TypeOf(inputs[0]).shape.size());
  const Ints to_last = InversePermutation(to_first);
  const bool gives_weights = plain.pass == ConvPass::kWeightGradient;
  for (size_t index = 0; index < inputs.size(); ++index) {
    Id& input = inputs[index];
    const bool is_weights = index == 1 && !gives_weights;
    if (is_weights != own.channels_first)
      input = builder.Transpose(input, is_weights ? to_last : to_first);
    // A copy ends in the cast, so that it moves half the bytes.
    if (own.is_large && settings.rounds_to_bfloat16(dtype))
      input = rewriter.Cast(builder.Dense(input), kBFloat16);
    input = own.is_large ? rewriter.Aligned(input) : builder.Dense(input);
  }
  const Id result = rewriter.Cast(builder.Add(own, inputs)[0], dtype);
  if (gives_weights == own.channels_first) return {result};
  return {builder.Transpose(result, gives_weights ? to_first : to_last)};
}

bool AddLibraryCall(const GpuConvolution& own, Emission& emission) {
  // ResNet-18 at a batch of 128 wants up to 762 MiB.
  const int64_t most_bytes = emission.aim() == runtime::Aim::kLeastMemory ? 32 << 20 : 1 << 30;
  const DType dtype = emission.input(0).dtype;
  const std::optional<LibraryPlan> plan =
      PlanConvolution(*emission.settings().gpu,
                      {own.plain.shape, own.plain.pass, dtype,
                       emission.settings().rounds_to_tf32(dtype), own.channels_first, most_bytes});
  if (!plan) return false;
  emission.Add(*plan, {{emission.Input(0).value(), true, false},
                       {emission.Input(1).value(), true, false},
                       {emission.Output(0), false, true}});
  return true;
}

void Lower(const GpuConvolution& own, Emission& emission) {
  if (own.is_large && AddLibraryCall(own, emission)) return;
  const ConvShape& shape = own.plain.shape;
  const primitives::Window& window = shape.window;
  const size_t rank = emission.input(0).shape.size() - 2;
  const DType dtype = emission.input(0).dtype;
  const bool forward = own.plain.pass == ConvPass::kForward;
  const auto declare = [&](PieceWriter& writer) {
    return Substitute(
        "const Convolution$0 layer = {$1, $2, $3, $4, $5};\nconst auto a = $6;\nconst auto b = "
        "$7;\n",
        WindowParameters(rank, own.channels_first), WindowText(writer, window, rank),
        ImagesText(writer, shape.groups * shape.in_channels, window.inputs()),
        ImagesText(writer, shape.groups * shape.out_channels, window.outputs()),
        ImagesText(writer, shape.in_channels, window.taps()), writer.By(shape.out_channels),
        emission.Reads(writer, 0), emission.Reads(writer, 1));
  };
  if (IsThin(own.plain)) {
    return emission.AddMap(1, [&](PieceWriter& writer) {
      return declare(writer) + Substitute("return {Cast<$0>(layer.Direct<$1, $2>(at, a, b))};",
                                          TypeName(dtype), forward, TypeName(SummedAs(dtype)));
    });
  }

  constexpr int kReadCycles = 6;  // Finding a tap's pixel is most of it.
  if (own.plain.pass == ConvPass::kWeightGradient) {
    const Tiles tiles({SummedAs(dtype), shape.groups, shape.out_channels,
                       shape.in_channels * window.taps(), shape.batch * window.outputs(),
                       kReadCycles});
    return tiles.AddTo(emission, 1, [&](PieceWriter& writer) {
      return declare(writer) +
             "const auto left = layer.Upstream(b, tile.matrix);\nconst auto right = layer.Terms(a, "
             "tile.matrix);\n"
             "const auto place = [&](Index row, Index column) { return layer.WeightAt(tile.matrix, "
             "row, column); };\n";
    });
  }
  const Tiles tiles(
      {SummedAs(dtype), shape.groups, forward ? shape.out_channels : shape.in_channels,
       shape.batch * (forward ? window.outputs() : window.inputs()),
       (forward ? shape.in_channels : shape.out_channels) * window.taps(), kReadCycles});
  tiles.AddTo(emission, 1, [&](PieceWriter& writer) {
    return declare(writer) + Substitute(
                                 "const auto left = layer.Filters<$0>(b, tile.matrix);\nconst auto "
                                 "right = layer.Patches<$0>(a, tile.matrix);\n"
                                 "const auto place = [&](Index row, Index column) { return "
                                 "layer.NearAt<$0>(tile.matrix, row, column); };\n",
                                 forward);
  });
}

}  // namespace

void AddConvolutionLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Convolution>({.takes = Takes, .rewrite = Rewrite});
  lowerings.Add<GpuConvolution>({.lower = Lower});
}

}  // namespace flatgrad::cuda
