// Activations and their derivatives, in their custom and their legacy forms.
#include <cmath>
#include <numbers>

#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

Value Cube(Value x) { return x * x * x; }
Value HardTanh(Value x) { return Clip(x, -1, 1); }
Value RectifiedTanh(Value x) { return Apply("relu", {Apply("tanh", {x})}); }
Value LogSigmoid(Value x) { return Apply("neg", {Apply("softplus", {Apply("neg", {x})})}); }
constexpr double kGeluSharpness = 1.702;
Value SigmoidGelu(Value x) { return Apply("swish", {x}, {{"alpha", kGeluSharpness}}); }

// libnd4j cubes the usual constant along with x, and models were trained with that.
Value PreciseGelu(Value x) {
  const Value inner = std::sqrt(2 / std::numbers::pi) * (x + Cube(0.044715 * x));
  return 0.5 * x * (Apply("tanh", {inner}) + 1);
}

// 1.7159 sign(u) (1 - 1 / d) for u = 2x / 3 and d = 1 + |u| + u^2 + 1.41645 u^4, with u factored
// out so that the slope at 0 is right.
Value RationalTanh(Value x) {
  const Value u = (2.0 / 3) * x;
  const Value rest = Abs(u) + 1.41645 * Cube(Abs(u)) + 1;
  return 1.7159 * u * rest / (Abs(u) * rest + 1);
}

// max(x, cutoff), whose gradient passes where x is larger.
Value Rectified(Value x, double cutoff) {
  if (cutoff == 0) return Apply("relu", {x});
  return Where(Apply("less_equal", {x, Like(x, cutoff)}), Like(x, cutoff), x);
}

// The one setting of an activation: a legacy op's scalar, or a custom op's real argument.
double Setting(const Translation& t, double fallback) {
  const Tensor& scalar = t.arguments().scalar;
  return scalar && scalar.size() == 1 ? scalar.DoubleAt(0) : t.Real(0, fallback);
}

Value Relu(Translation& t) { return Rectified(t.Data(0), Setting(t, 0)); }
Value Relu6(Translation& t) { return Where(t.Data(0) < 6, Relu(t), Like(t.Data(0), 6)); }
Value Elu(Translation& t) { return Apply("elu", {t.Data(0)}, {{"alpha", Setting(t, 1)}}); }
Value LeakyRelu(Translation& t) {
  return Apply("leaky_relu", {t.Data(0)}, {{"alpha", Setting(t, 0.01)}});
}
Value ThresholdedRelu(Translation& t) {
  return Apply("thresholdedrelu", {t.Data(0)}, {{"threshold", t.Real(0, 0)}});
}

// The slopes cover all axes after the batch, but for those that the arguments list. In that
// list 0 is the last axis, and -1 the one before.
Value Prelu(Translation& t) {
  Value shape = Apply("shape_of", {t[0]}, {{"start", 1}});
  Ints shared = t.IntsFrom(0);
  for (int64_t& axis : shared) {
    if (axis < -kMaxRank) Unsupported("with the shared axis ", axis);
    --axis;
  }
  const Value places = t.IntsConstant(shared);
  shape = Apply("scatter_elements", {shape, places, Apply("ones_like", {places})});
  return Apply("prelu", {t[0], Apply("reshape", {t[1], shape})});
}

// The derivative of one of our ops.
Value Slope(absl::string_view op, Value x, Attrs attrs = {}) {
  return Apply(absl::StrCat(op, "_bp"), {x, Apply("ones_like", {x})}, std::move(attrs));
}

Value HardTanhSlope(Value x) { return Slope("clip", x, {{"min", -1.0}, {"max", 1.0}}); }
Value GeluSlope(Value x) { return Slope("swish", x, {{"alpha", kGeluSharpness}}); }

Value RationalTanhSlope(Value x) {
  const Value u = Abs((2.0 / 3) * x);
  const Value d = u + u * u + 1.41645 * u * Cube(u) + 1;
  return 1.7159 * 2 / 3 * (2 * u + 4 * 1.41645 * Cube(u) + 1) / (d * d);
}

// Both corners count as the sloping part.
Value HardSigmoidSlope(Value x) {
  return Where(Apply("greater", {Abs(x), Like(x, 2.5)}), Like(x, 0), Like(x, 0.2));
}

Value LeakyReluSlope(Translation& t) {
  return Where(t.Data(0) < 0, Like(t.Data(0), Setting(t, 0.01)), Like(t.Data(0), 1));
}

Value Softmax(Translation& t, absl::string_view op) {
  t.IgnoreOtherInputs();  // The backward op may also be handed the forward result.
  return Apply(op, {t[0]}, {{"axis", t.Int(0, -1)}});
}

constexpr CustomRule kCustom[] = {
    {"cube", Cube, kLast},
    {"relu", Relu, kLast},
    {"relu6", Relu6, kLast},
    {"lrelu", LeakyRelu, kLast},
    {"prelu", Prelu, kLast},
    {"crelu", "crelu", kLast},
    {"thresholdedrelu", ThresholdedRelu, kLast},
    {"elu", Elu, kLast},
    {"selu", "selu", kLast},
    {"sigmoid", "sigmoid", kLast},
    {"hardsigmoid", "hardsigmoid", kLast},
    {"tanh", "tanh", kLast},
    {"hardtanh", HardTanh, kLast},
    {"rationaltanh", RationalTanh, kLast},
    {"rectifiedtanh", RectifiedTanh, kLast},
    {"softplus", "softplus", kLast},
    {"softsign", "softsign", kLast},
    {"silu", "swish", kLast},
    {"softmax", +[](Translation& t) { return Softmax(t, "softmax"); }, kSecond},
    {"log_softmax", +[](Translation& t) { return Softmax(t, "log_softmax"); }, kSecond},
};

constexpr LegacyRule kLegacy[] = {
    {kSame, 6, "cube", Cube},
    {kStrict, 4, "tanhderivative", +[](Value x) { return Slope("tanh", x); }},
    {kStrict, 6, "sigmoidderivative", +[](Value x) { return Slope("sigmoid", x); }},
    {kStrict, 7, "softsignderivative", +[](Value x) { return Slope("softsign", x); }},
    {kStrict, 9, "seluderivative", +[](Value x) { return Slope("selu", x); }},
    {kStrict, 10, "hard_sigmoidderivative", HardSigmoidSlope},
    {kStrict, 13, "swishderivative", +[](Value x) { return Slope("swish", x); }},
    {kStrict, 58, "mishderivative", +[](Value x) { return Slope("mish", x); }},
    {kStrict, 21, "cubederivative", +[](Value x) { return 3 * x * x; }},
    {kStrict, 26, "sigmoid", "sigmoid"},
    {kStrict, 28, "softplus", "softplus"},
    {kStrict, 29, "tanh", "tanh"},
    {kStrict, 33, "hardtanh", HardTanh},
    {kStrict, 34, "softsign", "softsign"},
    {kStrict, 35, "elu", Elu},
    {kStrict, 36, "hard_sigmoid", "hardsigmoid"},
    {kStrict, 37, "rational_tanh", RationalTanh},
    {kStrict, 38, "rectified_tanh", RectifiedTanh},
    {kStrict, 42, "selu", "selu"},
    {kStrict, 43, "swish", "swish"},
    {kStrict, 49, "logsigmoid", LogSigmoid},
    {kStrict, 53, "gelu", SigmoidGelu},
    {kStrict, 55, "precise_gelu", PreciseGelu},
    {kStrict, 57, "mish", "mish"},
    {kScalar, 35, "leakyrelu", LeakyRelu},
    {kScalar, 39, "relu", Relu},
    {kScalar, 40, "relu6", Relu6},
    {kStrict, 5, "hardtanhderivative", HardTanhSlope},
    {kStrict, 11, "rational_tanh_derivative", RationalTanhSlope},
    {kStrict, 12, "rectified_tanh_derivative",
     +[](Value x) { return Slope("relu", x) * Slope("tanh", x); }},
    {kStrict, 54, "gelu_derivative", GeluSlope},
    {kScalar, 7, "elu", Elu},
    {kScalar, 36, "leakyreluderivative", LeakyReluSlope},
};

}  // namespace

RuleTable ActivationRules() { return {kCustom, kLegacy}; }

}  // namespace flatgrad::importers::samediff
