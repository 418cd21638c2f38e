// The definition of a recurrence: a few ops for each step.
#include "absl/strings/match.h"
#include "ops/support/recurrence.h"

namespace flatgrad::ops::recurrence {
namespace {

using primitives::Curve;

constexpr int64_t kMaxUnrolledSteps = 100'000;

Expr Clipped(Expr x, double low, double high) {
  return Where(x < low, low, Where(x > high, high, x));
}

constexpr Activation kActivations[] = {
    {"sigmoid", Curve::kSigmoid, 0, 0, 0, [](Expr x, double, double) { return Sigmoid(x); }},
    {"tanh", Curve::kTanh, 0, 0, 0, [](Expr x, double, double) { return Tanh(x); }},
    {"relu", Curve::kRelu, 0, 0, 0, [](Expr x, double, double) { return Relu(x); }},
    {"affine", Curve::kAffine, 2, 1, 0,
     [](Expr x, double alpha, double beta) { return alpha * x + beta; }},
    {"leakyrelu", Curve::kLeakyRelu, 1, 0.01, 0,
     [](Expr x, double alpha, double) { return Where(x > 0, x, alpha * x); }},
    {"thresholdedrelu", Curve::kThresholdedRelu, 1, 1, 0,
     [](Expr x, double alpha, double) { return PassIfGreater(x, alpha, x); }},
    {"scaledtanh", Curve::kScaledTanh, 2, 1, 1,
     [](Expr x, double alpha, double beta) { return alpha * Tanh(beta * x); }},
    {"hardsigmoid", Curve::kHardSigmoid, 2, 0.2, 0.5,
     [](Expr x, double alpha, double beta) { return Clipped(alpha * x + beta, 0, 1); }},
    {"elu", Curve::kElu, 1, 1, 0,
     [](Expr x, double alpha, double) { return Where(x > 0, x, alpha * Apply("expm1", {x})); }},
    {"softsign", Curve::kSoftsign, 0, 0, 0,
     [](Expr x, double, double) { return x / (1 + Abs(x)); }},
    {"softplus", Curve::kSoftplus, 0, 0, 0,
     [](Expr x, double, double) { return Where(x > 0, x + Log1p(Exp(-x)), Log1p(Exp(x))); }},
};

struct State {
  Expr h;
  Expr c;
};

class CellDefinition {
 public:
  explicit CellDefinition(const Call& call)
      : call_(call),
        cell_(call.String("cell")),
        names_(call.attr("activations").AsStrings()),
        alphas_(call.attr("alphas").AsFloats()),
        betas_(call.attr("betas").AsFloats()),
        hidden_(call[kWeights].dim(1)) {
    // Cut once, so that each piece has one partner for all the steps.
    const Expr r = call[kWeights];
    weights_ = cell_ == "gru" ? Split(r, 0, {2 * hidden_, hidden_}) : Exprs{r};
    for (Expr& weights : weights_) weights = SwapAxes(weights, 0, 1);
    if (is_lstm() && call[kExtra]) peepholes_ = Split(call[kExtra], 0, Ints(3, hidden_));
  }

  bool is_lstm() const { return cell_ == "lstm"; }

  State Step(Expr fed, const State& before) const {
    if (is_lstm()) return Lstm(fed, before);
    if (cell_ == "rnn") return {Gate(0, fed + MatMul(before.h, weights_[0]))};
    return {Gru(fed, before.h)};
  }

 private:
  Expr Activate(size_t index, Expr x) const {
    return FindActivation(names_.at(index)).apply(x, alphas_.at(index), betas_.at(index));
  }

  Expr Limited(Expr x, absl::string_view limit) const {
    return call_.Has(limit) ? Clipped(x, -call_.Float(limit), call_.Float(limit)) : x;
  }

  Expr Gate(size_t activation, Expr x) const { return Activate(activation, Limited(x, "clip")); }

  Exprs Gates(Expr x) const { return Split(x, 1, Ints(x.dim(1) / hidden_, hidden_)); }

  Expr Gru(Expr fed, Expr h) const {
    const Exprs inputs = Gates(fed);
    const Exprs recurrent = Gates(MatMul(h, weights_[0]));
    const Expr z = Gate(0, inputs[0] + recurrent[0]);
    const Expr r = Gate(0, inputs[1] + recurrent[1]);
    const Expr bias = call_[kExtra];
    const Expr reset = cell_ == "gru" ? MatMul(r * h, weights_[1])
                                      : r * (bias ? recurrent[2] + bias : recurrent[2]);
    return (1 - z) * Gate(1, inputs[2] + reset) + z * h;
  }

  State Lstm(Expr fed, const State& before) const {
    const Exprs inputs = Gates(fed + MatMul(before.h, weights_[0]));
    const auto gate = [&](int index, Expr c) {
      return Gate(0, peepholes_.empty() ? inputs[index] : inputs[index] + peepholes_[index] * c);
    };
    const Expr i = gate(0, before.c);
    const Expr f = call_.Bool("input_forget") ? 1 - i : gate(2, before.c);
    const Expr c = Limited(f * before.c + i * Gate(1, inputs[3]), "cell_clip");
    return {gate(1, c) * Activate(2, c), c};
  }

  const Call& call_;
  std::string cell_;
  std::vector<std::string> names_;
  std::vector<double> alphas_;
  std::vector<double> betas_;
  int64_t hidden_;
  Exprs weights_;
  Exprs peepholes_;
};

// One split has one partner, where a slice for each step would pad each gradient to full size.
Exprs StepsOf(Expr x) {
  return Split(Reshape(x, {x.dim(0) * x.dim(1), x.dim(2)}), 0, Ints(x.dim(0), x.dim(1)));
}

}  // namespace

const Activation& FindActivation(absl::string_view name) {
  std::string known;
  for (const Activation& activation : kActivations) {
    if (absl::EqualsIgnoreCase(name, activation.name)) return activation;
    absl::StrAppend(&known, " ", activation.name);
  }
  Refuse("the activation ", Quoted(name), " is unknown. The choices are:", known, ".");
}

Exprs Unrolled(const Call& call) {
  Expr fed = MatMul(call[kInput], SwapAxes(call[kInputWeights], 0, 1));
  if (call[kBias]) fed = fed + call[kBias];
  const int64_t steps = fed.dim(0);
  const Shape shape = {fed.dim(1), call[kWeights].dim(1)};
  Require(steps <= kMaxUnrolledSteps, "there are ", steps, " steps, but at most ",
          kMaxUnrolledSteps,
          " can be unrolled. Longer sequences run in float32, with their first derivative.");
  const CellDefinition cell(call);
  const Expr zeros = Full(fed, {fed.dtype(), shape}, 0);
  State state = {call[kInitialH] ? call[kInitialH] : zeros,
                 call[kInitialC] ? call[kInitialC] : zeros};
  const Exprs inputs = StepsOf(fed);
  const Exprs active = call[kActive] ? StepsOf(call[kActive]) : Exprs();
  Exprs states(steps);
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t time = call.Bool("reverse") ? steps - 1 - step : step;
    const State next = cell.Step(inputs[time], state);
    state.h = active.empty() ? next.h : Where(active[time], next.h, state.h);
    if (next.c) state.c = active.empty() ? next.c : Where(active[time], next.c, state.c);
    states[time] = state.h;
  }
  Exprs results = {Reshape(Concat(states, 0), {steps, shape[0], shape[1]}), state.h};
  if (cell.is_lstm()) results.push_back(state.c);
  return results;
}

}  // namespace flatgrad::ops::recurrence
