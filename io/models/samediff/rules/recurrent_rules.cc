// Recurrent layers, and single steps of them.
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// The clip, and the activations of the gates, the candidate and the output. Those are the integers
// from `first` on, with the reals that follow the clip.
Attrs LstmAttrs(const Translation& t, size_t first, int directions) {
  constexpr std::pair<const char*, int> kActivations[] = {
      {"tanh", 0},       {"relu", 0},        {"sigmoid", 0},
      {"affine", 2},     {"leakyrelu", 1},   {"thresholdedrelu", 1},
      {"scaledtanh", 2}, {"hardsigmoid", 0}, {"elu", 1},
      {"softsign", 0},   {"softplus", 0}};
  constexpr int64_t kHardSigmoid = 7;
  std::vector<std::string> names;
  std::vector<double> settings[2];
  for (int direction = 0; direction < directions; ++direction) {
    size_t next = 1;
    for (const size_t index : {first, first + 1, first + 2}) {
      const auto [name, count] = kActivations[t.Mode(index, std::size(kActivations))];
      names.emplace_back(name);
      for (int i = 0; i < count; ++i) settings[i].push_back(t.Real(next++));
      if (t.Int(index) != kHardSigmoid) continue;
      settings[0].push_back(0.2);
      settings[1].push_back(0.5);
    }
  }
  Attrs attrs = {
      {"activations", names}, {"activation_alpha", settings[0]}, {"activation_beta", settings[1]}};
  if (t.Real(0, 0) != 0) attrs.Set("cell_clip", t.Real(0));
  return attrs;
}

// Reorders the equal blocks along the last axis.
Value Regrouped(Value x, IntSpan order) {
  if (!x) return x;
  const Values blocks = SplitEvenly(x, -1, order.size());
  Values pieces;
  for (const int64_t block : order) pieces.push_back(blocks[block]);
  return Concat(pieces, -1);
}

enum Direction : uint8_t { kForward, kBackward, kSummed, kJoined, kStacked, kDirectionCount };

// From our [steps, directions, batch, hidden].
Value LstmSequence(Value y, int64_t direction, int64_t layout) {
  if (direction == kStacked) return y;
  if (direction == kJoined) {
    y = Apply("reshape", {Transpose(y, {0, 2, 1, 3})},
              {{"shape", Ints{0, 0, -1}}, {"zero_copies", true}});
  } else {
    y = Apply(direction == kSummed ? "reduce_sum" : "squeeze", {y}, {{"axes", 1}});
  }
  return layout == 0 ? y : Transpose(y, layout == 1 ? Ints{1, 0, 2} : Ints{1, 2, 0});
}

// The first five flags announce inputs, and the last three choose outputs. Gates go from the order
// i, f, c, o to our i, o, f, c.
Values Lstm(Translation& t) {
  const int64_t layout = t.Mode(0, 4);
  const int64_t direction = t.Mode(1, kDirectionCount);
  const bool both = direction >= kSummed;
  if ((layout == 3) != (direction == kStacked))
    Unsupported("with layout ", layout, " in direction ", direction);
  // On its own, the backward direction takes a short sequence to be the last steps of x.
  const bool from_end = direction == kBackward && t.Bool(1);
  const auto in_order = [&](Value x) {
    return from_end ? Apply("reverse", {x}, {{"axes", 0}}) : x;
  };
  size_t next = 3;
  const auto announced = [&](size_t flag) { return t.Bool(flag) ? t[next++] : Value(); };
  const auto stacked = [&](Value x) { return x && !both ? ExpandDims(x, 0) : x; };
  const auto gates = [&](Value x) { return Regrouped(stacked(x), {0, 3, 1, 2}); };
  const Value bias = gates(announced(0));
  const Value lengths = announced(1);
  const Value initial_h = stacked(announced(2));
  const Value initial_c = stacked(announced(3));
  const Value peepholes = Regrouped(stacked(announced(4)), {0, 2, 1});
  Attrs attrs = LstmAttrs(t, 2, both ? 2 : 1);
  attrs.Set("direction", both                                ? "bidirectional"
                         : direction == kForward || from_end ? "forward"
                                                             : "reverse");
  const Ints steps_first = layout == 1 ? Ints{1, 0, 2} : layout == 2 ? Ints{2, 0, 1} : Iota(3);
  const Values results =
      t.ApplyAll("lstm",
                 {in_order(Transpose(t[0], steps_first)), Transpose(gates(t[1]), {0, 2, 1}),
                  Transpose(gates(t[2]), {0, 2, 1}),
                  bias ? Concat({bias, Apply("zeros_like", {bias})}, -1) : bias,
                  lengths ? Cast(lengths, kInt64) : lengths, initial_h, initial_c, peepholes},
                 std::move(attrs), 3);
  Values outputs;
  if (t.Bool(5)) outputs.push_back(LstmSequence(in_order(results[0]), direction, layout));
  for (const size_t state : {1, 2}) {
    if (!t.Bool(5 + state)) continue;
    outputs.push_back(both ? results[state] : Squeeze(results[state], 0));
  }
  return outputs;
}

// From [in, gates] to our [1, gates, in].
Value OneDirection(Value weights) { return ExpandDims(Apply("transpose", {weights}), 0); }

// x, two weights, perhaps a bias, h, c and perhaps peepholes, as the two flags announce. x and the
// states may lack the batch.
Values LstmStep(Translation& t) {
  const size_t state = t.Bool(0) ? 4 : 3;
  const auto gates = [&](size_t input) { return Regrouped(t[input], {0, 3, 1, 2}); };
  const auto step = [&](size_t input) {
    return ExpandDims(Apply("flatten", {t[input]}, {{"axis", -1}}), 0);
  };
  const Value bias = t.Bool(0) ? ExpandDims(gates(3), 0) : Value();
  const Values results = t.ApplyAll(
      "lstm",
      {step(0), OneDirection(gates(1)), OneDirection(gates(2)),
       bias ? Concat({bias, Apply("zeros_like", {bias})}, -1) : bias, Value(), step(state),
       step(state + 1), t.Bool(1) ? ExpandDims(Regrouped(t[state + 2], {0, 2, 1}), 0) : Value()},
      LstmAttrs(t, 0, 1), 3);
  return {ReshapeLike(results[1], t[state]), ReshapeLike(results[2], t[state])};
}

// x [steps, batch, in], the first state, two weights and a bias, with gates in the order r, u, c.
Value Gru(Translation& t) {
  if (t.Bool(0)) Unsupported("with linearBeforeReset");  // Which libnd4j refuses, yet always does.
  const auto gates = [&](size_t input) { return Regrouped(t[input], {1, 0, 2}); };
  const Value bias = Reshape(gates(4), {1, -1});
  return Squeeze(
      Apply("gru",
            {t[0], OneDirection(gates(2)), OneDirection(gates(3)),
             Concat({bias, Apply("zeros_like", {bias})}, -1), Value(), ExpandDims(t[1], 0)},
            {{"linear_before_reset", 1}}),
      1);
}

// x, two weights and both biases, and then perhaps the first state, the lengths or both.
Values Elman(Translation& t, bool time_major) {
  Value state;
  Value lengths;
  for (size_t input = 4; input < 6 && t.Has(input); ++input) {
    const std::optional<DType> dtype = t.arguments().operands[input].dtype;
    const bool is_lengths = input == 5 || (!t.Has(5) && dtype && !IsFloat(*dtype));
    (is_lengths ? lengths : state) = is_lengths ? Cast(t[input], kInt64) : ExpandDims(t[input], 0);
  }
  const Ints order = time_major ? Iota(3) : Ints{1, 0, 2};
  const Values results = t.ApplyAll("rnn",
                                    {Transpose(t[0], order), OneDirection(t[1]), OneDirection(t[2]),
                                     Reshape(t[3], {1, -1}), lengths, state},
                                    {}, 2);
  return {Transpose(Squeeze(results[0], 1), order), Squeeze(results[1], 0)};
}

// The lengths may take the place of the first states, so no operand is made a float.
Values BothWays(Translation& t, absl::string_view op, Attrs attrs, size_t results) {
  Values operands = t.Inputs(t.input_count());
  if (t.Has(9)) operands[9] = t.Index(9);
  return t.ApplyAll(op, operands, std::move(attrs), results);
}

constexpr CustomRule kCustom[] = {
    {"lstmLayer", Lstm, kEachOutput},
    {"gru", Gru, kLast},
    {"static_rnn", +[](Translation& t) { return Elman(t, /*time_major=*/true); }},
    {"dynamic_rnn", +[](Translation& t) { return Elman(t, t.Flag(0)); }},
    {"static_bidirectional_rnn",
     +[](Translation& t) { return BothWays(t, "static_bidirectional_rnn", {}, 3); }},
    {"dynamic_bidirectional_rnn",
     +[](Translation& t) {
       return BothWays(t, "dynamic_bidirectional_rnn", {{"time_major", t.Flag(0)}}, 4);
     }},
    {"lstmLayerCell", LstmStep},
    {"lstmLayerCellBp", +[](Translation& t) { return LstmStep(t)[0]; }, kLast},
};

}  // namespace

RuleTable RecurrentRules() { return {kCustom}; }

}  // namespace flatgrad::importers::samediff
