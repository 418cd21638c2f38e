#include "runtime/execute/mapping/batcher.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "graph/elements.h"
#include "ops/language/emit.h"
#include "runtime/execute/mapping/primitive_rules.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Form;

// A program of so many instructions compiles in a few tenths of a second.
constexpr int64_t kBriefLines = 200'000;
// Each value that is read ends a stage of the plan.
constexpr int64_t kLinesForARead = kBriefLines / 4;

IntSpan ItemShape(Expr stack) { return IntSpan(stack.shape()).subspan(1); }

}  // namespace

Expr AsStack(Batched x, int64_t count) {
  return x.is_stack ? x.value : EmitBroadcast(x.value, Stacked(x.value.type(), count).shape);
}

Expr ItemOf(Batched x, int64_t index) {
  return x.is_stack ? EmitReshape(EmitSlice(x.value, 0, index, 1, 1), ItemShape(x.value)) : x.value;
}

Expr Stack(ops::ExprSpan items) {
  ops::Exprs rows;
  for (const Expr item : items) rows.push_back(EmitReshape(item, Stacked(item.type(), 1).shape));
  return EmitConcat(rows, 0);
}

Expr WithItemRank(Expr stack, int rank) {
  Shape shape = stack.shape();
  shape.insert(shape.begin() + 1, rank + 1 - stack.rank(), 1);
  return EmitReshape(stack, shape);
}

ops::Id Batcher::Lift(ops::Id value, bool is_stack) {
  const Expr x = below_.Wrap(value);
  const IntSpan shape = is_stack ? ItemShape(x) : x.shape();
  values_.push_back({{x, is_stack}, {x.dtype(), {shape.begin(), shape.end()}}});
  return static_cast<ops::Id>(values_.size() - 1);
}

ops::Id Batcher::StackOf(ops::Id value) const { return AsStack(Lowered(value), count_).value(); }

ops::Id Batcher::ItemOf(ops::Id value, int64_t index) const {
  return runtime::ItemOf(Lowered(value), index).value();
}

ops::Exprs Batcher::Briefly(absl::FunctionRef<ops::Exprs()> work) {
  if (lines_left_) return work();
  lines_left_ = kBriefLines;
  const absl::Cleanup unbound = [&] { lines_left_.reset(); };
  return work();
}

void Batcher::Spend(int64_t lines) {
  if (!lines_left_) return;
  *lines_left_ -= lines;
  if (*lines_left_ < 0) throw Apart();
}

ops::Ids Batcher::Emit(ops::Instruction instruction, absl::Span<const TensorType> results) {
  Spend(1);
  const bool varies = std::ranges::any_of(instruction.inputs,
                                          [&](ops::Id input) { return Lowered(input).is_stack; });
  ops::Ids ids;
  if (std::ranges::all_of(results, [](const TensorType& type) { return type.size() == 0; })) {
    for (const TensorType& type : results) ids.push_back(Constant(Tensor::Zeros(type)));
  } else if (!varies) {
    for (ops::Id& input : instruction.inputs) input = Lowered(input).value.value();
    for (const ops::Id result : below().Emit(std::move(instruction), results))
      ids.push_back(Lift(result, /*is_stack=*/false));
  } else if (instruction.form == Form::kPrimitive) {
    PrimitiveUse use{std::move(instruction.primitive), {}, results, count_};
    for (const ops::Id input : instruction.inputs) use.operands.push_back(Lowered(input));
    for (const Expr stack : EmitForAllItems(use)) ids.push_back(Lift(stack.value(), true));
  } else {
    ids.push_back(Lift(EmitOnStacks(std::move(instruction), results[0]), true));
  }
  return ids;
}

// The same instruction, one axis further on.
ops::Id Batcher::EmitOnStacks(ops::Instruction instruction, const TensorType& result) {
  const Form form = instruction.form;
  const bool broadcasts = form == Form::kElement || form == Form::kBroadcast;
  for (ops::Id& input : instruction.inputs) {
    Batched x = Lowered(input);
    if (form == Form::kConcat) x.value = AsStack(x, count_);
    if (broadcasts && x.is_stack)
      x.value = WithItemRank(x.value, static_cast<int>(result.shape.size()));
    input = x.value.value();
  }
  Ints& axes = instruction.ints;
  if (form == Form::kSlice || form == Form::kConcat) ++axes[0];
  if (form == Form::kReduce || form == Form::kTranspose) {
    for (int64_t& axis : axes) ++axis;
  }
  if (form == Form::kTranspose) axes.insert(axes.begin(), 0);
  const TensorType stack = Stacked(result, count_);
  CheckShape(stack.shape);
  return below().Emit(std::move(instruction), {stack})[0];
}

ops::Id Batcher::Constant(Tensor value) { return Lift(below().Constant(std::move(value)), false); }

Tensor Batcher::Read(ops::Id value) {
  const auto [x, is_stack] = Lowered(value);
  if (is_stack) throw Apart();
  if (!x.IsConstant()) Spend(kLinesForARead);
  return x.Read();
}

// Whoever asks may go on to read it.
bool Batcher::IsConstant(ops::Id value) const {
  return !Lowered(value).is_stack && Lowered(value).value.IsConstant();
}

std::optional<double> Batcher::Uniform(ops::Id value) const {
  return Lowered(value).value.Uniform();
}

std::optional<Ints> Batcher::Transposed(ops::Id value) const {
  const auto [x, is_stack] = Lowered(value);
  std::optional<Ints> places = x.Transposed();
  if (!places || !is_stack) return places;
  const int64_t items = places->front();
  places->erase(places->begin());
  for (int64_t& place : *places) place -= place > items ? 1 : 0;
  return std::ranges::is_sorted(*places) ? std::nullopt : places;
}

}  // namespace flatgrad::runtime
