// Convolutions. Weights are packed by a step of their own where that pays, which for constants runs
// once.
#include "backends/cpu/lowering/convolution.h"

#include <numeric>
#include <utility>

#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/lowering/expanded_depthwise.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using kernels::ConvMethod;
using kernels::ConvPass;
using primitives::Convolution;
using primitives::VisitFloat;

// Its convolution lacks the sizes of the images, so that all plans share the result.
struct PackWeights : ChosenConvolution {
  int64_t elements;

  const char* name() const {
    return convolution.pass == ConvPass::kForward ? "pack_conv_forward"
                                                  : "pack_conv_input_gradient";
  }
  ops::Types Infer(ops::TypeSpan /*inputs*/) const { return {{storage, {elements}}}; }

  // Packing only moves bits, so packing the weights' numbers tells where each one went.
  bool Unpacks() const { return method != ConvMethod::kRounded && elements <= INT32_MAX; }
  void Unpack(const Tensor& result, Tensor& weights) const {
    VisitFloat(weights.dtype(), [&]<typename T>(T) {
      using Number = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
      std::vector<Number> numbers(weights.size());
      std::vector<Number> places(elements);
      std::iota(numbers.begin(), numbers.end(), 1);
      const auto conv = Make<T>();
      const int64_t scratch_bytes = conv->packing().thread_scratch_bytes;
      const std::shared_ptr<std::byte> scratch = AllocateAligned(scratch_bytes);
      conv->Pack(reinterpret_cast<const T*>(numbers.data()), reinterpret_cast<T*>(places.data()),
                 kernels::Workers(1, scratch.get(), scratch_bytes));
      std::vector<T> wide(storage == weights.dtype() ? 0 : elements);
      if (!wide.empty())
        kernels::CastRun(kernels::FindCastLoop(storage, kFloat32), result.data<std::byte>(),
                         wide.data(), elements);
      const T* from = wide.empty() ? result.data<T>() : wide.data();
      T* to = weights.mutable_data<T>();
      for (int64_t i = 0; i < elements; ++i) {
        if (places[i] != 0) to[places[i] - 1] = from[i];
      }
    });
  }
};

Kernel LowerPacking(const PackWeights& packing, const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  return VisitFloat(dtype, [&]<typename T>(T) {
    const auto conv = packing.Make<T>();
    const kernels::ElementLoop narrow =
        packing.storage == dtype ? nullptr : kernels::FindCastLoop(dtype, packing.storage);
    const auto run = [conv, narrow, elements = packing.elements](const KernelCall& call) {
      T* packed = narrow != nullptr ? reinterpret_cast<T*>(call.scratch) : call.output<T>(0);
      conv->Pack(call.input<T>(0), packed, call.workers);
      if (narrow != nullptr) kernels::CastRun(narrow, packed, call.output<std::byte>(0), elements);
    };
    return Kernel{run,
                  {.scratch_bytes = narrow != nullptr ? packing.elements * SizeOf(dtype) : 0,
                   .thread_scratch_bytes = conv->packing().thread_scratch_bytes,
                   .splits = true}};
  });
}

Kernel LowerConvolution(const CpuConvolution& chosen, const KernelSpec& spec) {
  return VisitFloat(spec.outputs[0].dtype, [&]<typename T>(T) {
    const auto conv = chosen.Make<T>();
    const kernels::ElementLoop widen = chosen.storage == spec.outputs[0].dtype
                                           ? nullptr
                                           : kernels::FindCastLoop(chosen.storage, kFloat32);
    const auto run = [conv, widen, packed = chosen.packed](const KernelCall& call) {
      conv->Run({call.input<T>(0), call.input<T>(1), call.output<T>(0), packed, call.scratch,
                 call.workers, call.epilogue, widen});
    };
    return Kernel{run, conv->needs()};
  });
}

// Whether a value has the zeros of a ReLU or of its gradient, a few steps back.
bool IsRectified(Id value, const ProgramBuilder& builder, int steps = 4) {
  using enum ops::ElementOp;
  const ops::Instruction& source = builder.program().LineOf(value).instruction;
  const auto inherits = [&](Id input) {
    return steps > 0 && IsRectified(input, builder, steps - 1);
  };
  const auto is_zero = [&](Id input) { return builder.Uniform(input) == 0.0; };
  if (source.form == Form::kCast) return inherits(source.inputs[0]);
  if (source.form == Form::kConcat) return inherits(source.inputs.back());
  if (source.form != Form::kElement) return false;
  switch (source.element_op()) {
    case kMaximum:
      return std::ranges::any_of(source.inputs, is_zero);
    case kPassIfGreater:
      return true;
    case kChain:     // By a norm's factor,
    case kMinimum:   // as in ReLU6,
    case kMultiply:  // and by a dropout's mask.
      return inherits(source.inputs[0]);
    default:
      return false;
  }
}

kernels::ConvOperands OperandsOf(Id first, Id second, const ProgramBuilder& builder) {
  return {.element_bytes = SizeOf(builder.TypeOf(second).dtype),
          .rectified = IsRectified(first, builder),
          .constant_weights = builder.IsConstant(second),
          .may_round = builder.precision() == kBFloat16};
}

// The dtype that constant weights were widened from, or else their own.
DType NarrowestOf(Id weights, const ProgramBuilder& builder) {
  const DType own = builder.TypeOf(weights).dtype;
  const ops::Instruction& source = builder.program().LineOf(weights).instruction;
  if (own != kFloat32 || source.form != Form::kCast || !builder.IsConstant(weights)) return own;
  const DType before = builder.TypeOf(source.inputs[0]).dtype;
  return before == kFloat16 || before == kBFloat16 ? before : own;
}

Ids AddChosen(const Convolution& convolution, ConvMethod method, Ids inputs,
              ProgramBuilder& builder) {
  CpuConvolution chosen = {{convolution, method, builder.TypeOf(inputs[1]).dtype}};
  if (chosen.convolution.pass == ConvPass::kWeightGradient)
    return builder.Add(chosen, builder.Dense(inputs));
  const kernels::Packing packing = VisitFloat(
      builder.TypeOf(inputs[1]).dtype, [&]<typename T>(T) { return chosen.Make<T>()->packing(); });
  chosen.packed = packing.elements > 0 && (packing.always || builder.IsConstant(inputs[1]));
  if (chosen.packed) {
    if (packing.may_narrow) chosen.storage = NarrowestOf(inputs[1], builder);
    PackWeights pack = {chosen, packing.elements};
    pack.convolution.shape.batch = 1;
    for (kernels::WindowAxis& axis : pack.convolution.shape.window.axes)
      axis.input = axis.output = 1;
    inputs[1] = builder.Add(pack, {builder.Dense(inputs[1])})[0];
  }
  return builder.Add(chosen, builder.Dense(inputs));
}

Ids RewriteConvolution(const Convolution& given, Ids inputs, ProgramBuilder& builder) {
  Convolution convolution = given;
  if (convolution.pass != ConvPass::kInputGradient)
    inputs[0] = WithoutBorder(inputs[0], 0, convolution.shape.window, builder);
  const ConvMethod method =
      ChooseMethod(convolution.shape, convolution.pass, OperandsOf(inputs[0], inputs[1], builder));
  return AddChosen(convolution, method, std::move(inputs), builder);
}

// How a pointwise convolution beats the same as a product, if it does.
std::optional<ConvMethod> BetterThanProduct(const Convolution& pointwise,
                                            kernels::ConvOperands operands) {
  // With fewer, there is no time to fetch the weights, or to pack those that vary.
  const int64_t fewest_pixels = operands.constant_weights ? 32 : 256;
  // Up to so many weights, a layer that streams is bound by memory, and gains a fifth.
  constexpr int64_t kThinWeights = 2048;
  const auto& [shape, pass] = pointwise;
  const bool rounds =
      std::exchange(operands.may_round, false) && MethodFits(ConvMethod::kRounded, shape, pass, 4);
  const bool thin = shape.weights() <= kThinWeights &&
                    std::min(shape.in_channels, shape.out_channels) >= 16 &&
                    kernels::Streams(shape, 4);
  const bool skips = operands.rectified && shape.window.outputs() >= fewest_pixels &&
                     ChooseMethod(shape, pass, operands) == ConvMethod::kChunked;
  const bool expands = operands.constant_weights && Expands(pointwise);
  if (!thin && !skips && !expands) return {};
  return rounds && skips ? ConvMethod::kRounded : ConvMethod::kChunked;
}

// Whether a matrix is the transpose of a dense one.
bool LiesByColumns(const Layout& x) { return x.strides == Ints{1, x.shape[0]}; }

}  // namespace

Id WithoutBorder(Id images, std::optional<double> padding, primitives::Window& window,
                 const ProgramBuilder& builder) {
  const Program& program = builder.program();
  const auto is_border = [&](Id piece) { return padding && builder.Uniform(piece) == padding; };
  const int64_t last = std::ssize(builder.TypeOf(images).shape) - 1;
  while (program.values[images].root == images && program.FormOf(images) == Form::kConcat) {
    const ops::Instruction& joined = program.LineOf(images).instruction;
    const int64_t axis = joined.ints[0];
    const Ids& pieces = joined.inputs;
    if (axis == 0 || axis == last ||
        std::ranges::count_if(pieces, is_border) + 1 != std::ssize(pieces))
      break;
    const auto inside = std::ranges::find_if_not(pieces, is_border);
    kernels::WindowAxis& along = window.axes.end()[axis - last];
    const int64_t length = builder.TypeOf(*inside).shape[axis];
    if (length < along.reach()) break;  // A tap might meet nothing but padding.
    for (auto piece = pieces.begin(); piece != inside; ++piece)
      along.pad += builder.TypeOf(*piece).shape[axis];
    along.input = length;
    images = *inside;
  }
  return images;
}

std::optional<Id> AsPointwiseConvolution(Id a, Id b, ProgramBuilder& builder) {
  const Layout left = builder.LayoutOf(a);
  const Layout right = builder.LayoutOf(b);
  if (left.dtype != kFloat32 || right.shape.size() != 2 || left.size() == 0 || right.size() == 0)
    return {};
  if (!right.IsDense() && !LiesByColumns(right)) return {};
  const int64_t k = right.shape[0];
  const int64_t n = right.shape[1];
  const int64_t m = left.size() / k;
  // The pass, its sizes, and its operands as dense matrices.
  Convolution pointwise;
  int64_t pixels = m;
  Ids operands = {a, b};
  if (left.IsDense()) {
    pointwise = right.IsDense() ? Convolution{{1, 1, n, k}, ConvPass::kInputGradient}
                                : Convolution{{1, 1, k, n}, ConvPass::kForward};
    if (!right.IsDense()) operands[1] = builder.Transpose(b, {1, 0});
  } else if (LiesByColumns(left) && right.IsDense()) {
    pointwise = {{1, 1, n, m}, ConvPass::kWeightGradient};
    pixels = k;
    operands = {b, builder.Transpose(a, {1, 0})};
  } else {
    return {};
  }
  pointwise.shape.window.axes.back() = {.input = pixels, .output = pixels};
  const auto method = BetterThanProduct(pointwise, OperandsOf(operands[0], operands[1], builder));
  if (!method) return {};
  operands[0] = builder.Reshape(operands[0], {1, pixels, builder.TypeOf(operands[0]).shape.back()});
  const Id result = AddChosen(pointwise, *method, operands, builder)[0];
  return builder.Reshape(result, primitives::WithSize(left.shape, std::ssize(left.shape) - 1, n));
}

void AddConvolutionLowerings(Lowerings& lowerings) {
  lowerings.Add<Convolution>({.rewrite = RewriteConvolution});
  lowerings.Add<PackWeights>({.lower = LowerPacking});
  lowerings.Add<CpuConvolution>({.lower = LowerConvolution, .take_in = TakeInExpansion});
}

}  // namespace flatgrad::cpu
