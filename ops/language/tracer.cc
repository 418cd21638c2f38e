#include "ops/language/tracer.h"

#include <algorithm>

#include "ops/language/signature.h"

namespace flatgrad::ops {
namespace {

bool AnyTraced(ExprSpan exprs) {
  return std::ranges::any_of(exprs, [](Expr x) { return x.slot() != 0; });
}

Expr Untraced(Expr x) { return x ? x.tracer().Wrap(x.value()) : x; }

Exprs Untraced(ExprSpan exprs) {
  Exprs result;
  for (const Expr x : exprs) result.push_back(Untraced(x));
  return result;
}

bool AnyPresent(ExprSpan exprs) {
  return std::ranges::any_of(exprs, [](Expr x) { return static_cast<bool>(x); });
}

bool IsView(Form form) {
  return form == Form::kReshape || form == Form::kBroadcast || form == Form::kTranspose ||
         form == Form::kSlice || form == Form::kConcat;
}

}  // namespace

// The gradients that have reached each slot during one walk back along the tape.
class Tracer::Sweep {
 public:
  Sweep(int32_t first_slot, int32_t end_slot)
      : first_slot_(first_slot), terms_(end_slot - first_slot) {}

  // This is where every gradient is summed back over broadcast axes, and gets its value's dtype.
  void Add(Expr value, Expr gradient) {
    if (!gradient || value.slot() < first_slot_) return;
    if (gradient.slot() == 0 && gradient.Uniform() == 0.0) return;
    terms_[value.slot() - first_slot_].push_back(
        value.tracer().Convert(SumTo(gradient, value.shape()), value.dtype()));
  }

  Expr Total(Expr value) const {
    if (value.slot() < first_slot_) return {};
    const Exprs& terms = terms_[value.slot() - first_slot_];
    if (terms.size() > 1) return ops::Apply("mergeadd", terms);
    return terms.empty() ? Expr() : terms.front();
  }

  Exprs Totals(ExprSpan values) const {
    Exprs totals;
    for (const Expr value : values) totals.push_back(Total(value));
    return totals;
  }

 private:
  int32_t first_slot_;
  std::vector<Exprs> terms_;
};

Ids Tracer::Emit(Instruction instruction, absl::Span<const TensorType> results) {
  const auto is_rounded = [&](Id value) { return unrounded_.contains(value); };
  if (std::ranges::any_of(instruction.inputs, is_rounded)) {
    if (instruction.form == Form::kCast && results[0].dtype == kFloat32) {
      return {Unrounded(instruction.inputs[0])};
    }
    if (instruction.form == Form::kCast && results[0].dtype == kFloat64) {
      instruction.inputs[0] = Unrounded(instruction.inputs[0]);
    } else if (IsView(instruction.form)) {
      const Id view = emitter_.Emit(instruction, results)[0];
      for (Id& input : instruction.inputs) input = Unrounded(input);
      const TensorType wide = {kFloat32, results[0].shape};
      unrounded_.try_emplace(view, emitter_.Emit(std::move(instruction), {wide})[0]);
      return {view};
    }
  }
  return emitter_.Emit(std::move(instruction), results);
}

Id Tracer::Widened(Id value) {
  const TensorType wide = {kFloat32, emitter_.TypeOf(value).shape};
  return emitter_.Emit({.form = Form::kCast, .inputs = {value}}, {wide})[0];
}

Id Tracer::Unrounded(Id value) {
  const auto found = unrounded_.find(value);
  return found != unrounded_.end() ? found->second : Widened(value);
}

// The plain cast is what goes on the tape, and lends its slot.
Expr Tracer::Convert(Expr x, DType dtype) {
  if (x.dtype() == kFloat64 && IsHalf(dtype)) x = Cast(x, kFloat32);
  const Expr cast = Cast(x, dtype);
  if (x.dtype() != kFloat32 || !IsHalf(dtype)) return cast;
  const Id rounded = emitter_.Emit({.form = Form::kCast, .inputs = {x.value()}, .code = kStandIn},
                                   {cast.type()})[0];
  unrounded_.try_emplace(rounded, x.value());
  return {this, rounded, cast.slot()};
}

Exprs Tracer::Apply(OpUse use, ExprSpan inputs, const Attrs& attrs, int output_count) {
  if (use.order > 0) return ApplyPartner(use, inputs, attrs, output_count);
  const Op& op = *use.op;
  CheckAttrs(op, attrs);
  const DType common = CheckOperands(op, inputs).value_or(kFloat32);
  const bool widen = IsHalf(common) && !op.moves_data;
  Exprs operands(inputs.begin(), inputs.end());
  for (size_t index = 0; index < operands.size(); ++index) {
    Expr& operand = operands[index];
    if (!operand) continue;
    const Port::Role role = InputPort(op, index).role;
    if (role == Port::kCondition) operand = Cast(operand, kBool);
    if (role == Port::kData || role == Port::kNumber) {
      // A comparison must find a value equal to a copy of it that was stored.
      operand = widen && op.no_gradient ? Wrap(Widened(operand.value()))
                                        : Cast(operand, widen ? kFloat32 : common);
    }
  }
  Exprs outputs = Expand(op, operands, attrs, output_count);
  for (Expr& output : outputs) {
    if (widen && output && output.dtype() == kFloat32) output = Convert(output, common);
  }
  return outputs;
}

Exprs Tracer::Expand(const Op& op, ExprSpan inputs, const Attrs& attrs, int output_count) {
  const bool fused = emitter_.WantsFused() && (op.fast || op.fast_bp);
  if (!op.bp && !fused && !op.no_gradient) {
    return op.expand(Call(*this, op, inputs, attrs, output_count));
  }
  const Exprs plain = Untraced(inputs);
  const Call call(*this, op, plain, attrs, output_count);
  Exprs outputs = fused && op.fast ? op.fast(call) : Exprs();
  if (!AnyPresent(outputs)) outputs = op.expand(call);
  if (op.no_gradient || !AnyTraced(inputs)) return outputs;
  for (Expr& output : outputs) output = WithNewSlot(output);
  tape_.push_back({&op, {inputs.begin(), inputs.end()}, outputs, attrs, output_count});
  return outputs;
}

void Tracer::VisitLive(absl::FunctionRef<void(Id)> visit) const {
  const auto visit_both = [&](Expr x) {
    if (!x) return;
    visit(x.value());
    if (const auto wide = unrounded_.find(x.value()); wide != unrounded_.end()) visit(wide->second);
  };
  for (Holder* holder : holders_) holder->VisitHeld(visit_both);
  for (const Entry& entry : tape_) {
    std::ranges::for_each(entry.inputs, visit_both);
    std::ranges::for_each(entry.outputs, visit_both);
  }
}

Expr Tracer::WithNewSlot(Expr x) {
  return x && IsFloat(x.dtype()) ? Expr(this, x.value(), next_slot_++) : x;
}

Exprs Tracer::ApplyPartner(OpUse use, ExprSpan inputs, const Attrs& attrs, int output_count) {
  const int upstream_count = static_cast<int>(inputs.size()) - output_count;
  if (upstream_count < 1) {
    Refuse(
        "a partner takes the op's inputs and then an upstream gradient for each output, and "
        "gives one gradient for each input. Here the partner of order ",
        use.order, " has ", inputs.size(), " inputs and ", output_count, " outputs.");
  }
  const ExprSpan operands = inputs.first(output_count);
  Exprs gradients = Gradients(
      [&](ExprSpan traced) {
        return Apply({use.op, use.order - 1}, traced, attrs, upstream_count);
      },
      operands, inputs.subspan(output_count));
  for (int index = 0; index < output_count; ++index) {
    const Expr operand = operands[index];
    if (operand && !gradients[index]) gradients[index] = Full(operand, operand.type(), 0);
  }
  return gradients;
}

Exprs Tracer::PartnerOf(const Entry& entry, ExprSpan upstreams, bool traced) {
  if (entry.op == nullptr) return {upstreams.front()};
  const Op& op = *entry.op;
  const Exprs inputs = traced ? entry.inputs : Untraced(entry.inputs);
  const Exprs outputs = traced ? entry.outputs : Untraced(entry.outputs);
  const Backward backward(Call(*this, op, inputs, entry.attrs, entry.output_count), outputs,
                          upstreams);
  if (op.fast_bp && !traced && emitter_.WantsFused()) {
    Exprs gradients = op.fast_bp(backward);
    if (!gradients.empty()) return gradients;
  }
  if (op.bp) return op.bp(backward);
  return Gradients(
      [&](ExprSpan operands) {
        return op.expand(Call(*this, op, operands, entry.attrs, entry.output_count));
      },
      inputs, upstreams);
}

Exprs Tracer::Gradients(absl::FunctionRef<Exprs(ExprSpan)> function, ExprSpan inputs,
                        ExprSpan upstreams) {
  // If the gradients are themselves being differentiated, the walk back goes on the tape as well.
  const bool traced = AnyTraced(inputs) || AnyTraced(upstreams);
  Exprs operands;
  const int32_t first_slot = next_slot_;
  for (const Expr input : inputs) {
    operands.push_back(WithNewSlot(input));
    if (input.slot() != 0) tape_.push_back({nullptr, {input}, {operands.back()}});
  }
  const size_t first_entry = tape_.size();
  const Exprs outputs = function(operands);
  if (upstreams.size() > outputs.size()) {
    Refuse("there are ", upstreams.size(), " upstream gradients for ", outputs.size(), " outputs");
  }

  const size_t end_entry = tape_.size();  // Casting an upstream may add entries.
  Sweep sweep(first_slot, next_slot_);
  for (size_t index = 0; index < upstreams.size(); ++index) {
    const Expr upstream = upstreams[index];
    if (!upstream || !outputs[index]) continue;
    if (upstream.shape() != outputs[index].shape()) {
      Refuse("the upstream gradient is ", ToString(upstream), ", but its output is ",
             ToString(outputs[index]), ". They must have one shape.");
    }
    sweep.Add(outputs[index], upstream);
  }
  for (size_t index = end_entry; index-- > first_entry;) {
    const Entry& entry = tape_[index];
    const Exprs totals = sweep.Totals(entry.outputs);
    if (!AnyPresent(totals)) continue;
    const Exprs gradients = PartnerOf(entry, totals, traced);
    const size_t count = std::min(gradients.size(), entry.inputs.size());
    for (size_t input = 0; input < count; ++input) sweep.Add(entry.inputs[input], gradients[input]);
  }
  Exprs gradients = sweep.Totals(operands);
  if (!traced) {
    tape_.resize(first_entry);
    next_slot_ = first_slot;
  }
  return gradients;
}

}  // namespace flatgrad::ops
