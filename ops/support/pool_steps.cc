#include "ops/support/pool_steps.h"

#include <cmath>
#include <limits>

#include "backends/cpu/kernels/pool.h"
#include "ops/language/emit.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {
namespace {

using kernels::PoolShape;
using kernels::Winner;

// Route is the transpose of Pick, and Spread that of Sum.
enum Step : uint8_t { kMax, kSum, kPick, kRoute, kSpread };

PoolShape ShapeOf(const Shape& images, const Attrs& attrs) {
  return {images.front(), images.back(), DecodeWindow(attrs)};
}

template <typename T>
void RunStep(const kernels::Pool<T>& pool, Step step, const KernelCall& call) {
  const T* from = call.input<T>(0);
  // Maxima that nobody reads have no buffer of their own.
  T* to = call.outputs[0] != nullptr ? call.output<T>(0) : reinterpret_cast<T*>(call.scratch);
  switch (step) {
    case kMax:
      return pool.Max(from, to, call.output<Winner<T>>(1), call.workers);
    case kSum:
      return pool.Sum(from, to, call.workers);
    case kPick:
      return pool.Pick(from, call.input<Winner<T>>(1), to, call.workers);
    case kRoute:
      return pool.Route(from, call.input<Winner<T>>(1), to, call.workers, call.epilogue);
    case kSpread:
      return pool.Spread(from, to, call.workers, call.epilogue);
  }
}

template <typename T>
Kernel TypedKernel(Step step, const KernelSpec& spec) {
  const PoolShape shape = ShapeOf(spec.inputs[0].shape, spec.attrs);
  const kernels::Pool<T> pool(shape);
  const bool scatters = step == kRoute || step == kSpread;
  auto flops = static_cast<double>(shape.batch * shape.window.outputs() * shape.channels);
  for (const WindowAxis& axis : shape.window.axes) {
    if (step != kPick && step != kRoute)
      flops *= static_cast<double>(std::min(axis.kernel, axis.input));
  }
  return {.run = [pool, step](const KernelCall& call) { RunStep(pool, step, call); },
          .scratch_bytes = spec.wanted[0] ? 0 : spec.outputs[0].bytes(),
          .flops = flops,
          .splits = scatters ? pool.scatter_parts() > 1 : pool.gathers_in_parts(),
          .epilogue_parts = scatters ? pool.scatter_parts() : 0};
}

template <Step kStep>
Kernel StepKernel(const KernelSpec& spec) {
  return (spec.outputs[0].dtype == kFloat32 ? TypedKernel<float> : TypedKernel<double>)(kStep,
                                                                                        spec);
}

// What one element of y has to do with x: `terms` are the indices in x of its window, by pixel.
struct PlainWindow {
  int64_t y;
  std::vector<std::pair<int64_t, int64_t>> terms;
};

void PlainMax(const PlainWindow& window, const Tensor& x, absl::Span<Tensor> outputs) {
  double best = -std::numeric_limits<double>::infinity();
  int64_t winner = -1;
  for (const auto& [pixel, index] : window.terms) {
    const double value = x.DoubleAt(index);
    if (winner >= 0 && value <= best) continue;
    if (std::isnan(best) && !std::isnan(value)) continue;
    best = value;
    winner = pixel;
  }
  outputs[0].Set(window.y, best);
  outputs[1].Set(window.y, static_cast<double>(winner));
}

template <Step kStep>
void Reference(absl::Span<const Tensor> inputs, const Attrs& attrs, absl::Span<Tensor> outputs) {
  const PoolShape shape = ShapeOf(inputs[0].shape(), attrs);
  const Tensor& from = inputs[0];
  Tensor& to = outputs[0];
  PlainWindow window;
  for (window.y = 0; window.y < shape.batch * shape.window.outputs() * shape.channels; ++window.y) {
    const int64_t output = window.y / shape.channels;
    const auto add_term = [&](int64_t /*tap*/, int64_t pixel) {
      const int64_t input = output / shape.window.outputs() * shape.window.inputs() + pixel;
      window.terms.emplace_back(pixel, input * shape.channels + window.y % shape.channels);
    };
    window.terms.clear();
    if (kStep != kPick && kStep != kRoute) {
      kernels::ForEachTap(shape.window, output % shape.window.outputs(), add_term);
    } else if (const int64_t winner = inputs[1].IntAt(window.y); winner >= 0) {
      add_term(0, winner);
    }
    if (kStep == kMax) {
      PlainMax(window, from, outputs);
      continue;
    }
    for (const auto& [pixel, x] : window.terms) {
      const bool scatters = kStep == kRoute || kStep == kSpread;
      const int64_t target = scatters ? x : window.y;
      to.Set(target, to.DoubleAt(target) + from.DoubleAt(scatters ? window.y : x));
    }
  }
}

// Indexed by Step. The internal ops have the same names.
constexpr Primitive kSteps[] = {
    {"window_max", StepKernel<kMax>, nullptr, Reference<kMax>},
    {"window_sum", StepKernel<kSum>, nullptr, Reference<kSum>},
    {"window_pick", StepKernel<kPick>, nullptr, Reference<kPick>},
    {"window_route", StepKernel<kRoute>, nullptr, Reference<kRoute>},
    {"window_spread", StepKernel<kSpread>, nullptr, Reference<kSpread>},
};

template <Step kStep>
Exprs Expand(const Call& call) {
  const Expr x = call[0];
  const Window window = DecodeWindow(call.attrs());
  const auto side = kStep == kRoute || kStep == kSpread ? &WindowAxis::input : &WindowAxis::output;
  std::vector<TensorType> types = {ImageType(x, window, side, x.dim(-1))};
  if (kStep == kMax) types.push_back({WinnerType(x, window.inputs()), types[0].shape});
  return Emit(kSteps[kStep], call.inputs(), types, call.attrs());
}

Exprs ApplyStep(Step step, ExprSpan inputs, const Attrs& attrs) {
  return ApplyAll(kSteps[step].name, inputs, attrs, step == kMax ? 2 : 1);
}

Exprs MaxBp(const Backward& call) {
  return ApplyStep(kRoute, {call.upstream(), call.output(1)}, call.attrs());
}

// A linear step's partner is its transpose.
template <Step kTranspose>
Exprs LinearBp(const Backward& call) {
  Exprs inputs(call.inputs().begin(), call.inputs().end());
  inputs[0] = call.upstream();
  return ApplyStep(kTranspose, inputs, call.attrs());
}

void AddStep(OpRegistry& registry, Step step, Expansion expand, Partner bp) {
  Op op = {.name = kSteps[step].name,
           .doc = "A step of pooling over channels-last images.",
           .inputs = {"x"},
           .attrs = {RequiredAttr("window", AttrType::kInts)},
           .internal = true,
           .expand = std::move(expand),
           .bp = std::move(bp)};
  if (step == kPick || step == kRoute) op.inputs.push_back(Index("winners"));
  if (step == kMax) op.outputs.push_back(Index("winners"));
  registry.Add(std::move(op));
}

}  // namespace

Exprs WindowMax(Expr x, const Window& window) {
  return ApplyStep(kMax, {x}, {{"window", EncodeWindow(window)}});
}

Expr WindowSum(Expr x, const Window& window) {
  return ApplyStep(kSum, {x}, {{"window", EncodeWindow(window)}})[0];
}

Expr WindowPick(Expr x, Expr winners, const Window& window) {
  return ApplyStep(kPick, {x, winners}, {{"window", EncodeWindow(window)}})[0];
}

DType WinnerType(Expr x, int64_t pixels) {
  if (x.dtype() == kFloat64) return kInt64;
  Require(pixels <= std::numeric_limits<int32_t>::max(), "cannot choose among ", pixels,
          " elements of ", ToString(x), ": the limit is 2^31 - 1, except in float64.");
  return kInt32;
}

void AddPoolSteps(OpRegistry& registry) {
  AddStep(registry, kMax, Expand<kMax>, MaxBp);
  AddStep(registry, kSum, Expand<kSum>, LinearBp<kSpread>);
  AddStep(registry, kPick, Expand<kPick>, LinearBp<kRoute>);
  AddStep(registry, kRoute, Expand<kRoute>, LinearBp<kPick>);
  AddStep(registry, kSpread, Expand<kSpread>, LinearBp<kSum>);
}

}  // namespace flatgrad::ops
