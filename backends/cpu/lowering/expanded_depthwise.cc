#include "backends/cpu/lowering/expanded_depthwise.h"

#include <algorithm>
#include <array>
#include <bit>

#include "absl/container/flat_hash_map.h"
#include "backends/cpu/kernels/expanded_depthwise.h"
#include "graph/trimming.h"

namespace flatgrad::cpu {
namespace {

using kernels::ConvMethod;
using kernels::ConvPass;
using kernels::ExpandedDepthwise;
using kernels::Term;

// Its operands are the narrow images, the two layers' packed weights, and the activation's values
// for each channel.
struct ExpandedConvolution {
  CpuConvolution pointwise;
  CpuConvolution depthwise;
  ops::Types results;
  int compound;
  std::array<float, kernels::kMaxCompoundNumbers> numbers;
  Ints tiles;  // The operand that each is, or -1 for the wide pixels.

  const char* name() const { return "expanded_conv_forward"; }
  Attrs Parameters() const {
    Attrs parameters = depthwise.Parameters();
    Ints activation = tiles;
    activation.push_back(compound);
    for (const float number : numbers) activation.push_back(std::bit_cast<uint32_t>(number));
    parameters.Set("activation", activation);
    parameters.Set("pointwise", static_cast<int>(pointwise.method));
    return parameters;
  }
  double Flops(ops::TypeSpan inputs) const {
    return pointwise.Flops(inputs) + depthwise.Flops(inputs);
  }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return results; }
};

Kernel LowerExpanded(const ExpandedConvolution& both, const KernelSpec& /*spec*/) {
  const auto kernel = std::make_shared<const ExpandedDepthwise>(
      both.depthwise.convolution.shape, both.pointwise.convolution.shape.in_channels,
      both.pointwise.method,
      ExpandedDepthwise::Activation{kernels::Compounds()[both.compound].loop, both.numbers});
  const auto run = [kernel, tiles = both.tiles](const KernelCall& call) {
    ExpandedDepthwise::Operands operands = {};
    for (size_t i = 0; i < tiles.size(); ++i) {
      if (tiles[i] >= 0) operands[i] = call.input<float>(tiles[i]);
    }
    kernel->Run({call.input<float>(0), call.input<float>(2), call.output<float>(0), /*packed=*/true,
                 call.scratch, call.workers, call.epilogue},
                call.input<float>(1), operands);
  };
  return {run, kernel->needs()};
}

// Holds the lines that lead to a value against the formula of a compound.
struct Fitting {
  const Program& program;
  const Term* next;
  std::array<std::optional<Id>, kernels::kMaxCompoundTiles> tiles;
  std::array<std::optional<float>, kernels::kMaxCompoundNumbers> numbers;
  Ids covered;  // The results of the formula's ops.

  bool Fit(Id value) {
    const auto [kind, code] = *next++;
    const ops::Instruction& source = program.LineOf(value).instruction;
    if (kind == Term::kTile) return (tiles[code] = tiles[code].value_or(value)) == value;
    if (kind == Term::kNumber) {
      if (source.form != Form::kConstant || program.ConstantOf(value).size() != 1) return false;
      const auto number = static_cast<float>(program.ConstantOf(value).DoubleAt(0));
      return (numbers[code] = numbers[code].value_or(number)) == number;
    }
    if (source.form != Form::kElement || source.code != code || !program.ShowsWholeRoot(value))
      return false;
    if (std::ranges::count(covered, program.values[value].root) == 0)
      covered.push_back(program.values[value].root);
    return std::ranges::all_of(source.inputs, [&](Id input) { return Fit(input); });
  }

  // Whether nothing but each other reads these results and `first`, and only one line the last.
  bool IsClosed(Id first, absl::Span<const int> readers) const {
    absl::flat_hash_map<Id, int> uses = {{covered.front(), 1}};
    for (const Id result : covered) {
      for (const Id input : program.LineOf(result).instruction.inputs)
        ++uses[program.values[input].root];
    }
    return uses[first] == readers[first] &&
           std::ranges::all_of(covered, [&](Id result) { return uses[result] == readers[result]; });
  }
};

bool IsPerChannel(const Program::Value& value, int64_t channels) {
  return value.type.shape.back() == channels && value.strides.back() == 1 &&
         std::ranges::count(value.strides, 0) == std::ssize(value.strides) - 1;
}

std::optional<ops::Instruction> Join(const CpuConvolution& depthwise, const Reading& reading,
                                     int compound) {
  const Program& program = reading.program;
  const int64_t channels = depthwise.convolution.shape.groups;
  Fitting fitting = {program, kernels::Compounds()[compound].formula.data()};
  if (!fitting.Fit(reading.line.instruction.inputs[0])) return {};
  ExpandedConvolution both = {.depthwise = depthwise,
                              .results = program.TypesOf(reading.line.results()),
                              .compound = compound};
  std::ranges::transform(fitting.numbers, both.numbers.begin(),
                         [](auto number) { return number.value_or(0); });
  std::optional<Id> wide;
  Ids inputs(3);
  for (const std::optional<Id> tile : fitting.tiles) {
    if (!tile) break;
    const bool is_wide = !IsPerChannel(program.values[*tile], channels);
    if (is_wide && wide) return {};
    both.tiles.push_back(is_wide ? -1 : std::ssize(inputs));
    if (is_wide) {
      wide = tile;
    } else {
      inputs.push_back(*tile);
    }
  }
  if (!wide || !program.ShowsWholeRoot(*wide)) return {};
  const ops::Instruction& source = program.LineOf(*wide).instruction;
  const CpuConvolution* pointwise = PrimitiveOf<CpuConvolution>(source);
  if (pointwise == nullptr || !pointwise->packed || pointwise->convolution.shape.groups > 1 ||
      pointwise->storage != kFloat32 || !Expands(pointwise->convolution) ||
      pointwise->convolution.shape.out_channels != channels ||
      !fitting.IsClosed(program.values[*wide].root, reading.readers)) {
    return {};
  }
  both.pointwise = *pointwise;
  inputs[0] = source.inputs[0];
  inputs[1] = source.inputs[1];
  inputs[2] = reading.line.instruction.inputs[1];
  return ops::Instruction{
      .form = Form::kPrimitive, .inputs = inputs, .primitive = ops::Primitive::Of(std::move(both))};
}

}  // namespace

bool Expands(const primitives::Convolution& pointwise) {
  constexpr int64_t kLargeElements = 192
                                     << 10;  // With its neighbours, more than an L2 cache holds.
  constexpr int64_t kMostWeights = 8 << 10;  // They stay in the L1 cache.
  const auto& [shape, pass] = pointwise;
  const primitives::WindowAxis& width = shape.window.axes.back();
  const bool is_pointwise = shape.window.taps() == 1 && shape.window.inputs() == width.input &&
                            shape.window.outputs() == width.input && width.stride == 1 &&
                            width.pad == 0;
  return pass == ConvPass::kForward && is_pointwise &&
         shape.out_channels >= std::max<int64_t>(2 * shape.in_channels, 16) &&
         shape.weights() <= kMostWeights &&
         shape.batch * width.output * shape.out_channels >= kLargeElements;
}

std::optional<ops::Instruction> TakeInExpansion(const CpuConvolution& depthwise,
                                                const Reading& reading) {
  const auto& [shape, pass] = depthwise.convolution;
  if (depthwise.method != ConvMethod::kDepthwise || pass != ConvPass::kForward ||
      !ExpandedDepthwise::Fits(shape))
    return {};
  for (int compound = 0; compound < std::ssize(kernels::Compounds()); ++compound) {
    if (std::optional<ops::Instruction> both = Join(depthwise, reading, compound)) return both;
  }
  return {};
}

void AddExpandedDepthwiseLowerings(Lowerings& lowerings) {
  if constexpr (Keeps("ops/primitives/convolution.h"))
    lowerings.Add<ExpandedConvolution>({.lower = LowerExpanded});
}

}  // namespace flatgrad::cpu
