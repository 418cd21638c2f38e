// A recurrence and its partner as one primitive each.
#include "ops/language/emit.h"
#include "ops/support/recurrence.h"

namespace flatgrad::ops::recurrence {
namespace {

using primitives::Cell;
using primitives::RecurrenceShape;

primitives::Variation VariationOf(const Call& call) {
  const auto limit = [&](const char* name) { return call.Has(name) ? call.Float(name) : HUGE_VAL; };
  primitives::Variation variation = {
      {}, limit("clip"), limit("cell_clip"), call.Bool("input_forget")};
  const std::vector<std::string> names = call.attr("activations").AsStrings();
  for (size_t i = 0; i < names.size(); ++i) {
    variation.activations.at(i) = {FindActivation(names[i]).curve,
                                   call.attr("alphas").AsFloats().at(i),
                                   call.attr("betas").AsFloats().at(i)};
  }
  return variation;
}

std::optional<RecurrenceShape> FusedShape(const Call& call) {
  const Expr x = call[kInput];
  if (!Supports(primitives::Recurrence(), x)) return {};
  const std::vector<std::string> names = call.attr("activations").AsStrings();
  constexpr Cell kCells[] = {Cell::kTanh, Cell::kGru, Cell::kGruResetAfter, Cell::kLstm};
  Cell cell = kCells[call.Choice("cell", {"rnn", "gru", "gru_reset_after", "lstm"})];
  std::vector<std::string> usual = {"sigmoid", "tanh", "tanh"};
  usual.resize(names.size());
  if (cell == Cell::kTanh) usual = {names.at(0) == "relu" ? "relu" : "tanh"};
  const bool varies = names != usual || call.Has("clip") || call.Has("cell_clip") ||
                      call.Bool("input_forget") || (cell == Cell::kLstm && call[kExtra]);
  if (!varies && names[0] == "relu") cell = Cell::kRelu;
  return RecurrenceShape{cell,
                         x.dim(0),
                         x.dim(1),
                         call[kWeights].dim(1),
                         call.Bool("reverse"),
                         x.dim(2),
                         varies ? std::optional(VariationOf(call)) : std::nullopt};
}

template <typename Pass>
Exprs EmitPass(const RecurrenceShape& shape, Exprs operands) {
  const Ints places = primitives::DropAbsent(operands, [](Expr x) { return !x; });
  return Emit(Pass{shape, places}, operands);
}

// The primitive fills in zeros by itself.
Expr UnlessZero(Expr x) { return x && x.Uniform() == 0.0 ? Expr() : x; }

struct History {
  Expr states;
  Expr cells;
  Expr saved;
};

History RunForward(const Call& call, const RecurrenceShape& shape) {
  const Exprs outputs = EmitPass<primitives::Recurrence>(
      shape,
      {call[kInput], call[kInputWeights], call[kWeights], call[kBias], UnlessZero(call[kInitialH]),
       UnlessZero(call[kInitialC]), call[kExtra], call[kActive]});
  const auto unless_empty = [](Expr x) { return x.size() > 0 ? x : Expr(); };
  return {outputs[0], unless_empty(outputs[1]), unless_empty(outputs[2])};
}

// The gradient of w in x w', over all steps and rows as one product.
Expr WeightGradient(Expr upstream, Expr x) {
  const int64_t rows = x.dim(0) * x.dim(1);
  return MatMul(SwapAxes(Reshape(upstream, {rows, upstream.dim(2)}), 0, 1),
                Reshape(x, {rows, x.dim(2)}));
}

}  // namespace

Exprs Fused(const Call& call) {
  const std::optional<RecurrenceShape> shape = FusedShape(call);
  if (!shape) return {};
  const History history = RunForward(call, *shape);
  const auto last = [&](Expr x) {
    return Squeeze(Slice(x, 0, shape->reverse ? 0 : shape->steps, 1), 0);
  };
  Exprs results = {Slice(history.states, 0, shape->reverse ? 0 : 1, shape->steps),
                   last(history.states)};
  if (history.cells) results.push_back(last(history.cells));
  return results;
}

Exprs FusedBp(const Backward& call) {
  const std::optional<RecurrenceShape> shape = FusedShape(call);
  if (!shape) return {};
  const int64_t hidden = shape->hidden;
  const History history = RunForward(call, *shape);
  const auto upstream = [&](int index) {
    return call.HasUpstream(index) ? call.upstream(index) : Expr();
  };
  const Expr peepholes = history.cells ? call[kExtra] : Expr();
  const Exprs outputs = EmitPass<primitives::RecurrenceBp>(
      *shape, {call[kWeights], history.states, history.cells, history.saved, call[kActive],
               upstream(0), upstream(1), history.cells ? upstream(2) : Expr(), peepholes});
  const Expr d_recurrent = outputs[shape->cell == Cell::kGruResetAfter ? 1 : 0];
  const Expr before = Slice(history.states, 0, shape->reverse ? 1 : 0, shape->steps);
  Exprs gradients(kExtra + 1);
  gradients[kInput] = MatMul(outputs[0], call[kInputWeights]);
  gradients[kInputWeights] = WeightGradient(outputs[0], call[kInput]);
  if (call[kBias]) gradients[kBias] = Sum(outputs[0], {0, 1});
  if (shape->cell == Cell::kGru) {
    gradients[kWeights] = Concat({WeightGradient(Slice(d_recurrent, 2, 0, 2 * hidden), before),
                                  WeightGradient(Slice(d_recurrent, 2, 2 * hidden, hidden),
                                                 Slice(history.saved, 2, 3 * hidden, hidden))},
                                 0);
  } else {
    gradients[kWeights] = WeightGradient(d_recurrent, before);
  }
  if (call[kInitialH]) gradients[kInitialH] = outputs[2];
  if (call[kInitialC]) gradients[kInitialC] = outputs[3];
  const auto d_gate = [&](int gate) { return Slice(d_recurrent, 2, gate * hidden, hidden); };
  if (peepholes) {
    const auto through = [&](int gate) {  // Only the output gate sees the new cell.
      const Expr cells =
          Slice(history.cells, 0, shape->reverse == (gate == 1) ? 0 : 1, shape->steps);
      return Sum(Chain(d_gate(gate), cells), {0, 1});
    };
    gradients[kExtra] = Concat({through(0), through(1), through(2)}, 0);
  } else if (call[kExtra]) {
    gradients[kExtra] = Sum(d_gate(2), {0, 1});
  }
  return gradients;
}

}  // namespace flatgrad::ops::recurrence
