// LSTMs, plain recurrences and SVDF. Their states are operands, which they renew.
//
// A usual LSTM of floats is our op. Any other is a loop, which rounds a quantised state at each
// step.
#include "io/models/tflite/rules/operation.h"

namespace flatgrad::importers::tflite {
namespace {

using namespace schema;  // NOLINT(*using-namespace): the generated tables.

enum Gate : uint8_t { kInput, kForget, kCell, kOutput };
enum class Steps : uint8_t { kOne, kFirst, kSecond };  // Where x has them.

Steps StepsOf(bool time_major) { return time_major ? Steps::kFirst : Steps::kSecond; }

Value Times(Value x, Value weights) { return MatMul(x, weights, false, /*transpose_b=*/true); }
Value Sigmoid(Value x) { return Apply("sigmoid", {x}); }
Value Limited(Value x, double limit) { return limit > 0 ? Clip(x, -limit, limit) : x; }

// One direction of a layer.
struct Pass {
  Operation& node;
  Steps steps;
  Activation activation;
  bool is_reversed = false;
  size_t x = 0;      // The operand that it reads,
  size_t extra = 0;  // and any second one.

  // [steps, batch, features], and back.
  Value StepsFirst(Value y) const { return steps == Steps::kSecond ? Transpose(y, {1, 0, 2}) : y; }
  Value Input(size_t operand) const {
    return steps == Steps::kOne ? ExpandDims(node[operand], 0) : StepsFirst(node[operand]);
  }
  Value Output(Value y) const { return steps == Steps::kOne ? Squeeze(y, 0) : StepsFirst(y); }

  // [batch, width]. A state of one row serves any batch.
  Value State(size_t operand, Value width) const {
    const Value rows =
        Apply("reshape", {node[operand], Apply("stack", {node.IntConstant(-1), width})});
    return Apply("broadcast_to", {rows, Apply("stack", {SizeAt(Input(x), 1), width})});
  }

  // What the inputs add to a gate, for all steps.
  Value Drive(size_t weights, size_t extra_weights) const {
    const Value sum = Times(Input(x), node[weights]);
    return extra > 0 ? sum + Times(Input(extra), node[extra_weights]) : sum;
  }

  // `step` gives the next states, of which the first is the result. Notes the last ones.
  Value Run(const Ints& operands, const Values& states, Values drives,
            absl::FunctionRef<Values(const Values& states, const Values& drives)> step) const {
    const auto rounded_step = [&](const Values& before, const Values& slices) {
      Values after = step(before, slices);
      after[0] = Rounded(after[0], node.Operand(operands[0]));
      after.push_back(Value(after[0]));
      return after;
    };
    const auto in_order = [&](Value y) {
      return is_reversed ? Apply("reverse", {y}, {{"axes", 0}}) : y;
    };
    const bool is_one =
        steps == Steps::kOne || node.StatedSize(x, steps == Steps::kFirst ? 0 : 1) == 1;
    for (Value& drive : drives) drive = is_one ? Squeeze(drive, 0) : in_order(drive);
    const Values last =
        is_one ? rounded_step(states, drives) : Scan(node, states, drives, rounded_step);
    for (size_t i = 0; i < states.size(); ++i) node.new_states[operands[i]] = last[i];
    return Output(is_one ? ExpandDims(last.back(), 0) : in_order(last.back()));
  }
};

// The operands from `first` on are the weights on x and on h, and the bias.
Value Recur(const Pass& pass, size_t first, size_t extra_weights = 0) {
  Operation& node = pass.node;
  const size_t state = first + 3;
  return pass.Run(
      {static_cast<int64_t>(state)}, {pass.State(state, SizeAt(node[first], 0))},
      {pass.Drive(first, extra_weights) + node[first + 2]},
      [&](const Values& h, const Values& drives) {
        return Values{Activated(drives[0] + Times(h[0], node[first + 1]), pass.activation)};
      });
}

// Each group of four operands is in the order of Gate.
class LstmPass {
 public:
  struct Places {
    size_t first = 1;   // Of the 17 weights and biases.
    size_t state = 18;  // h, and then c.
    size_t norms = 20;  // Or 0.
    size_t extra_weights = 0;
  };

  LstmPass(const Pass& pass, const auto& options, const Places& places)
      : pass_(pass),
        node_(pass.node),
        places_(places),
        cell_clip_(options.cell_clip),
        projection_clip_(options.projection_clip) {}

  Value Run() const {
    const Value units = SizeAt(node_[OnX(kCell)], 0);
    const Values states = {
        pass_.State(places_.state, Projects() ? SizeAt(node_[Projection()], 0) : units),
        pass_.State(places_.state + 1, units)};
    if (IsUsual()) return RunAsOneOp(states);
    Values drives;
    for (const Gate gate : {kForget, kCell, kOutput, kInput}) {
      if (!node_.Has(OnX(gate)) && gate == kInput) break;
      const Value drive = pass_.Drive(OnX(gate), places_.extra_weights + gate);
      drives.push_back(HasNorm(gate) ? drive : drive + node_[Bias(gate)]);
    }
    const auto h = static_cast<int64_t>(places_.state);
    return pass_.Run({h, h + 1}, states, drives, [&](const Values& before, const Values& slices) {
      return Step(before[0], before[1], slices);
    });
  }

 private:
  size_t OnX(Gate gate) const { return places_.first + gate; }
  size_t OnH(Gate gate) const { return places_.first + 4 + gate; }
  size_t Peephole(Gate gate) const { return places_.first + 8 + std::min(gate, kCell); }
  size_t Bias(Gate gate) const { return places_.first + 11 + gate; }
  size_t Projection() const { return places_.first + 15; }
  bool Projects() const { return node_.Has(Projection()); }
  bool HasNorm(Gate gate) const { return places_.norms > 0 && node_.Has(places_.norms + gate); }
  bool IsDiagonal() const { return node_.StatedRank(OnH(kCell)) == 1; }

  bool IsUsual() const {
    return pass_.activation == Activation::Tanh && pass_.extra == 0 && node_.Has(OnX(kInput)) &&
           !node_.Has(Peephole(kForget)) && !Projects() && !HasNorm(kForget) && !IsDiagonal() &&
           !IsQuantized(node_.Operand(places_.state));
  }

  Value RunAsOneOp(const Values& states) const {
    const auto joined = [&](size_t first) {
      return ExpandDims(Concat({node_[first + kInput], node_[first + kOutput],
                                node_[first + kForget], node_[first + kCell]},
                               0),
                        0);
    };
    const Value bias = joined(Bias(kInput));
    Attrs attrs = {{"direction", pass_.is_reversed ? "reverse" : "forward"}};
    if (cell_clip_ > 0) attrs.Set("cell_clip", cell_clip_);
    const Values results =
        node_.ApplyAll("lstm",
                       {pass_.Input(pass_.x), joined(OnX(kInput)), joined(OnH(kInput)),
                        Concat({bias, Apply("zeros_like", {bias})}, 1), Value(),
                        ExpandDims(states[0], 0), ExpandDims(states[1], 0)},
                       attrs, 3);
    for (const size_t i : {0, 1}) node_.new_states[places_.state + i] = Squeeze(results[1 + i], 0);
    return pass_.Output(Squeeze(results[0], 1));
  }

  // `drives` end with the input gate's, if there is one.
  Values Step(Value old_h, Value old_c, const Values& drives) const {
    const Value h =
        Rounded(old_h, node_.Operand(places_.state));  // It shows a loop's h as integers.
    const auto sum_of = [&](Gate gate, Value c) {
      const Value weights = node_[OnH(gate)];
      Value sum = drives[(gate + 3) % 4] + (IsDiagonal() ? h * weights : Times(h, weights));
      if (gate != kCell && node_.Has(Peephole(gate))) sum = sum + c * node_[Peephole(gate)];
      if (!HasNorm(gate)) return sum;
      return Apply("layer_norm", {sum, node_[places_.norms + gate], node_[Bias(gate)]},
                   {{"epsilon", 1e-8}});
    };
    const Value forget = Sigmoid(sum_of(kForget, old_c));
    const Value input = drives.size() == 4 ? Sigmoid(sum_of(kInput, old_c)) : 1 - forget;
    const Value c =
        Rounded(Limited(forget * old_c + input * Activated(sum_of(kCell, old_c), pass_.activation),
                        cell_clip_),
                node_.Operand(places_.state + 1));
    const Value output = Sigmoid(sum_of(kOutput, c)) * Activated(c, pass_.activation);
    if (!Projects()) return {output, c};
    const Value projected = Times(output, node_[Projection()]);
    const size_t bias = Projection() + 1;
    return {Limited(node_.Has(bias) ? projected + node_[bias] : projected, projection_clip_), c};
  }

  const Pass pass_;
  Operation& node_;
  const Places places_;
  const double cell_clip_;
  const double projection_clip_;
};

// One matrix on x and h side by side. It also gives the two values in between.
Values BasicLstm(Operation& node) {
  const Value both = Concat({node[0], node[1]}, -1);
  const Value sums = Times(both, node[2]) + node[3];
  const Values gates = SplitEvenly(sums, -1, 4);  // Input, cell, forget and output.
  const Value c = Sigmoid(gates[0]) * Apply("tanh", {gates[1]}) + Sigmoid(gates[2]) * node[4];
  const Value h = Sigmoid(gates[3]) * Apply("tanh", {c});
  node.new_states = {{1, Rounded(h, node.Operand(1))}, {4, Rounded(c, node.Operand(4))}};
  return {h, c, both, sums};
}

Values LstmCell(Operation& node) {
  const auto& options = node.Options<LstmT>();
  if (options.is_basic) return BasicLstm(node);
  return {LstmPass({node, Steps::kOne, options.activation}, options, {}).Run()};
}

// A second input is either the backward pass's own, or has weights in both passes.
Values BothWays(Operation& node, const auto& options, size_t extra,
                absl::FunctionRef<Value(const Pass&)> run) {
  Pass pass = {node, StepsOf(options.time_major), options.activation};
  const bool has_weights = node.Has(extra + 2) && node.StatedSize(extra + 2, 0) != 0;
  const bool has_extra = node.Has(extra) && node.StatedSize(extra, 0) != 0;
  if (has_extra && has_weights) pass.extra = extra;
  const Value forward = run(pass);
  pass.is_reversed = true;
  if (has_extra && !has_weights) pass.x = extra;
  const Values both = {forward, run(pass)};
  return options.merges_outputs ? Values{Concat(both, -1)} : both;
}

// Each filter remembers its last products with x, and weighs those. `rank` filters make a unit.
Value FilterBank(Operation& node) {
  const auto& options = node.Options<SvdfT>();
  const Value past =
      Apply("reshape", {node[4], Concat({node.IntsConstant({-1}), ShapeOf(node[2])}, 0)});
  const Value newest = Rounded(ExpandDims(Times(node[0], node[1]), -1), node.Operand(4));
  const Value shape = Concat({Apply("shape_of", {newest}, {{"end", 1}}), ShapeOf(node[2])}, 0);
  const Value kept = Apply("slice", {Apply("broadcast_to", {past, shape})},
                           {{"starts", 1}, {"ends", INT_MAX}, {"axes", 2}});
  const Value memory = Concat({kept, newest}, 2);
  node.new_states[4] = Apply("flatten", {memory});
  const Value filters = Apply("reduce_sum", {memory * node[2]}, {{"axes", 2}});
  const Value units =
      Apply("reshape", {filters}, {{"shape", Ints{0, -1, options.rank}}, {"zero_copies", true}});
  const Value sum = Apply("reduce_sum", {units}, {{"axes", 2}});
  // LiteRT's kernel for integers asks for a relu, and applies none.
  const Activation activation = IsQuantized(node.Result()) ? Activation::None : options.activation;
  return Activated(node.Has(3) ? sum + node[3] : sum, activation);
}

constexpr Rule<Operation> kRules[] = {
    {"LSTM", LstmCell},
    {"UNIDIRECTIONAL_SEQUENCE_LSTM",
     +[](Operation& node) {
       const auto& options = node.Options<SequenceLstmT>();
       return LstmPass({node, StepsOf(options.time_major), options.activation}, options, {}).Run();
     }},
    {"BIDIRECTIONAL_SEQUENCE_LSTM",
     +[](Operation& node) {
       const auto& options = node.Options<TwoWayLstmT>();
       return BothWays(node, options, 39, [&](const Pass& pass) {
         using Places = LstmPass::Places;
         return LstmPass(pass, options,
                         pass.is_reversed ? Places{18, 37, 0, 44} : Places{1, 35, 0, 40})
             .Run();
       });
     }},
    {"RNN",
     +[](Operation& node) {
       return Recur({node, Steps::kOne, node.Options<RnnT>().activation}, 1);
     }},
    {"UNIDIRECTIONAL_SEQUENCE_RNN",
     +[](Operation& node) {
       const auto& options = node.Options<SequenceRnnT>();
       return Recur({node, StepsOf(options.time_major), options.activation}, 1);
     }},
    {"BIDIRECTIONAL_SEQUENCE_RNN",
     +[](Operation& node) {
       return BothWays(node, node.Options<TwoWayRnnT>(), 9, [](const Pass& pass) {
         return pass.is_reversed ? Recur(pass, 5, 11) : Recur(pass, 1, 10);
       });
     }},
    {"SVDF", FilterBank},
};

}  // namespace

Rules RecurrentRules() { return kRules; }

}  // namespace flatgrad::importers::tflite
