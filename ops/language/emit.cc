#include "ops/language/emit.h"

#include <algorithm>
#include <cmath>

#include "ops/language/tracer.h"
#include "ops/primitives/instruction.h"

namespace flatgrad::ops {
namespace {

Exprs EmitAll(Instruction instruction, ExprSpan inputs, absl::Span<const TensorType> types) {
  Tracer& tracer = inputs.front().tracer();
  const bool floats = std::ranges::any_of(types, IsFloat, &TensorType::dtype);
  for (const Expr input : inputs) {
    if (floats && input.slot() != 0) {
      RefuseWith(absl::StatusCode::kInternal, "a gradient would be lost in a bare primitive");
    }
    instruction.inputs.push_back(input.value());
  }
  for (const TensorType& type : types) CheckShape(type.shape);
  Exprs results;
  for (const Id value : tracer.Emit(std::move(instruction), types)) {
    results.push_back(tracer.Wrap(value));
  }
  return results;
}

Expr EmitOne(Form form, ExprSpan inputs, const TensorType& type, Ints ints = {}, uint8_t code = 0) {
  return EmitAll({.form = form, .ints = std::move(ints), .code = code}, inputs, {&type, 1}).front();
}

TensorType Reshaped(Expr x, IntSpan shape) { return {x.dtype(), {shape.begin(), shape.end()}}; }

[[noreturn]] void RefuseBroadcast(Expr x, Expr y) {
  int back = 1;
  while (x.dim(-back) == y.dim(-back) || x.dim(-back) == 1 || y.dim(-back) == 1) ++back;
  std::string hint;
  const auto [small, large] = x.rank() < y.rank() ? std::pair(x, y) : std::pair(y, x);
  Shape padded = small.shape();
  padded.resize(large.rank(), 1);
  if (BroadcastShapes(padded, large.shape())) {
    hint = absl::StrCat(" To align them from the left, reshape ", ToString(small.shape()), " to ",
                        ToString(padded), ".");
  }
  Refuse("cannot broadcast ", ToString(x), " with ", ToString(y),
         ". Shapes align from the right, where ", x.dim(-back), " meets ", y.dim(-back), ".", hint);
}

}  // namespace

Expr EmitElement(ElementOp op, ExprSpan operands) {
  TensorType type = operands.back().type();
  for (size_t i = 0; i + 1 < operands.size(); ++i) {
    FLATGRAD_CHECK(operands[i].dtype() ==
                   (op == ElementOp::kSelect && i == 0 ? kBool : type.dtype));
    if (operands[i].shape() == type.shape) continue;
    for (const Expr other : operands.subspan(i + 1)) {
      if (!BroadcastShapes(operands[i].shape(), other.shape())) RefuseBroadcast(operands[i], other);
    }
    type.shape = BroadcastShapes(operands[i].shape(), type.shape).value_or(type.shape);
  }
  if (IsComparison(op)) type.dtype = kBool;
  return EmitOne(Form::kElement, operands, type, {}, static_cast<uint8_t>(op));
}

Expr EmitCast(Expr x, DType dtype) {
  return x.dtype() == dtype ? x : EmitOne(Form::kCast, {x}, {dtype, x.shape()});
}

Expr EmitReduce(ReduceOp op, Expr x, IntSpan axes) {
  const DType dtype = x.dtype();
  const Expr wide = Widened(x);
  TensorType type = wide.type();
  Ints sorted(axes.begin(), axes.end());
  std::ranges::sort(sorted);
  for (const int64_t axis : sorted) type.shape[axis] = 1;
  if (x.size() > 0) {
    return EmitCast(EmitOne(Form::kReduce, {wide}, type, sorted, static_cast<uint8_t>(op)), dtype);
  }
  // Over nothing, the result is the op's identity; a cast saturates an infinity for integers.
  const double identities[] = {0, 1, dtype == kBool ? 0 : -HUGE_VAL, HUGE_VAL};
  return Full(x, {dtype, type.shape}, identities[static_cast<int>(op)]);
}

Expr EmitReshape(Expr x, IntSpan shape) { return EmitOne(Form::kReshape, {x}, Reshaped(x, shape)); }

Expr EmitTranspose(Expr x, IntSpan permutation) {
  return EmitOne(Form::kTranspose, {x}, {x.dtype(), Permuted(x.shape(), permutation)},
                 {permutation.begin(), permutation.end()});
}

Expr EmitBroadcast(Expr x, IntSpan shape) {
  return EmitOne(Form::kBroadcast, {x}, Reshaped(x, shape));
}

Expr EmitSlice(Expr x, int axis, int64_t start, int64_t count, int64_t step) {
  TensorType type = x.type();
  type.shape[axis] = count;
  return EmitOne(Form::kSlice, {x}, type, {axis, count > 0 ? start : 0, count > 1 ? step : 1});
}

Expr EmitConcat(ExprSpan pieces, int axis) {
  TensorType type = pieces.front().type();
  for (const Expr piece : pieces.subspan(1)) {
    type.shape[axis] += piece.dim(axis);
    CheckShape(type.shape);
  }
  return EmitOne(Form::kConcat, pieces, type, {axis});
}

Exprs EmitPrimitive(std::shared_ptr<const Primitive> primitive, ExprSpan inputs) {
  Types types;
  for (const Expr input : inputs) types.push_back(input.type());
  types = primitive->Infer(types);
  return EmitAll({.form = Form::kPrimitive, .primitive = std::move(primitive)}, inputs, types);
}

bool SupportsPrimitive(const Primitive& fused, Expr first) {
  return first.tracer().emitter().Supports(fused, first.dtype());
}

}  // namespace flatgrad::ops
