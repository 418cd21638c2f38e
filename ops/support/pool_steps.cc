#include "ops/support/pool_steps.h"

#include <cmath>
#include <limits>

#include "ops/language/emit.h"
#include "ops/primitives/pooling.h"

namespace flatgrad::ops {
namespace {

using primitives::Pooling;
using Step = Pooling::Step;
using enum Pooling::Step;

template <Step kStep>
Exprs Expand(const Call& call) {
  return Emit(Pooling{kStep, DecodeWindow(call.attrs())}, call.inputs());
}

// The internal ops have the names of the primitives.
Exprs ApplyStep(Step step, ExprSpan inputs, const Attrs& attrs) {
  return ApplyAll(Pooling{step}.name(), inputs, attrs, step == kMax ? 2 : 1);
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
  Op op = {.name = Pooling{step}.name(),
           .doc = "A step of pooling over channels-last images.",
           .inputs = {"x"},
           .attrs = {RequiredAttr("window", AttrType::kInts)},
           .internal = true,
           .expand = std::move(expand),
           .bp = std::move(bp)};
  if (Pooling{step}.takes_winners()) op.inputs.push_back(Index("winners"));
  if (step == kMax) op.outputs.push_back(Index("winners"));
  registry.Add(std::move(op));
}

}  // namespace

Exprs WindowMax(Expr x, const Window& window) {
  WinnerType(x, window.inputs());
  return ApplyStep(kMax, {x}, {{"window", EncodeWindow(window)}});
}

Expr WindowSum(Expr x, const Window& window) {
  return ApplyStep(kSum, {x}, {{"window", EncodeWindow(window)}})[0];
}

Expr WindowPick(Expr x, Expr winners, const Window& window) {
  return ApplyStep(kPick, {x, winners}, {{"window", EncodeWindow(window)}})[0];
}

DType WinnerType(Expr x, int64_t pixels) {
  const DType dtype = primitives::WinnerDType(x.dtype());
  Require(dtype == kInt64 || pixels <= std::numeric_limits<int32_t>::max(), "cannot choose among ",
          pixels, " elements of ", ToString(x), ": the limit is 2^31 - 1, except in float64.");
  return dtype;
}

void AddPoolSteps(OpRegistry& registry) {
  AddStep(registry, kMax, Expand<kMax>, MaxBp);
  AddStep(registry, kSum, Expand<kSum>, LinearBp<kSpread>);
  AddStep(registry, kPick, Expand<kPick>, LinearBp<kRoute>);
  AddStep(registry, kRoute, Expand<kRoute>, LinearBp<kPick>);
  AddStep(registry, kSpread, Expand<kSpread>, LinearBp<kSum>);
}

}  // namespace flatgrad::ops
