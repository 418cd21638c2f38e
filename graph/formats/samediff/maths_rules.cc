// Element-wise ops, in their custom and their legacy forms.
#include <cmath>
#include <numbers>

#include "flatgrad/graph/formats/samediff/rules.h"

namespace flatgrad::samediff {
namespace {

using enum Partner;

Value Abs(Value x) { return Apply("abs", {x}); }
Value Cube(Value x) { return x * x * x; }
Value Clip(Value x, double low, double high) {
  return Apply("clip", {x}, {{"min", low}, {"max", high}});
}
Value HardTanh(Value x) { return Clip(x, -1, 1); }
Value RectifiedTanh(Value x) { return Apply("relu", {Apply("tanh", {x})}); }
Value LogSigmoid(Value x) { return Apply("neg", {Apply("softplus", {Apply("neg", {x})})}); }
Value SigmoidGelu(Value x) { return Apply("swish", {x}, {{"alpha", 1.702}}); }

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

// Halves round away from zero.
Value Round(Value x) {
  const Value whole = Apply("trunc", {x});
  return whole + Apply("trunc", {2 * (x - whole)});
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

// The slopes cover all axes after the batch, but for those that the arguments list.
Value Prelu(Translation& t) {
  Value shape = Apply("shape_of", {t[0]}, {{"start", 1}});
  Ints shared = t.IntsFrom(0);
  for (int64_t& axis : shared) {
    if (axis <= 0) Unsupported("with the shared axis ", axis);
    --axis;
  }
  const Value places = t.IntsConstant(shared);
  shape = Apply("scatter_elements", {shape, places, Apply("ones_like", {places})});
  return Apply("prelu", {t[0], Apply("reshape", {t[1], shape})});
}

Value ClipByValue(Translation& t) {
  return t.Has(1) ? Apply("clip", t.Inputs(3)) : Clip(t[0], t.Real(0), t.Real(1));
}

Value ReverseSubtract(Value x, Value y) { return y - x; }
Value ReverseDivide(Value x, Value y) { return y / x; }
Value SafeDivide(Value x, Value y) {
  return Where(y == 0, Like(x, 0), x / Where(y == 0, Like(y, 1), y));
}
Value TruncateDivide(Value x, Value y) { return CastLike(Cast(x, kInt64) / Cast(y, kInt64), x); }
Value Assign(Value x, Value y) {
  return Apply("broadcast_to", {CastLike(y, x), Apply("shape_of", {x})});
}
Value Step(Value x, Value cutoff) { return CastLike(Apply("greater", {x, cutoff}), x); }
Value ReplaceNans(Value x, Value y) { return Where(Apply("isnan", {x}), y, x); }
Value LogWithBase(Value x, Value base) { return Apply("log", {x}) / Apply("log", {base}); }
Value PowSlope(Value x, Value y) { return y * Apply("pow", {x, y + -1}); }
Value Axpy(Translation& t) { return (t.Has(2) ? t[2] : Like(t[0], t.Real(0, 1))) * t[0] + t[1]; }

// The derivative of one of our ops.
template <const char* kPartner>
Value Slope(Value x) {
  return Apply(kPartner, {x, Apply("ones_like", {x})});
}
constexpr char kTanh[] = "tanh_bp";
constexpr char kSigmoid[] = "sigmoid_bp";
constexpr char kSoftsign[] = "softsign_bp";
constexpr char kSelu[] = "selu_bp";
constexpr char kHardSigmoid[] = "hardsigmoid_bp";
constexpr char kSwish[] = "swish_bp";
constexpr char kMish[] = "mish_bp";

Value MergeMaxIndex(Translation& t) { return Apply("mergemaxindex", t.Inputs(t.input_count())); }
Value Select(Translation& t) { return Where(t[0], t.Data(1), t.Data(2)); }
// With a condition alone, the coordinates where it holds, one element to a row.
Value SelectOrFind(Translation& t) {
  return t.Has(1) ? Select(t) : Apply("transpose", {Apply("nonzero", {t[0]})});
}

Value Assert(Translation& t) {
  t.IgnoreOtherInputs();  // They are its message.
  return Apply("assert", {t[0]});
}
Value Noop(Translation& t) {
  t.IgnoreOtherInputs();
  return t.Constant(Tensor::Scalar(kBool, 0));
}

constexpr CustomRule kCustom[] = {
    {"add", "add", kLast},
    {"subtract sub Sub", "subtract", kLast},
    {"multiply Mul", "multiply", kLast},
    {"divide Div", "divide", kLast},
    {"realdiv RealDiv", "divide", kLast},
    {"reversesubtract RSub", ReverseSubtract, kLast},
    {"reversedivide RDiv", ReverseDivide, kLast},
    {"divide_no_nan", SafeDivide},
    {"truncatediv", TruncateDivide},
    {"floordiv", "floordiv", kLast},
    {"floormod", "floormod", kLast},
    {"squaredsubtract squareddifference", "squaredsubtract", kLast},
    {"maximum", "maximum", kLast},
    {"minimum", "minimum", kLast},
    {"Pow pow", "pow", kLast},
    {"tf_atan2", "atan2"},
    {"assign set copy", Assign, kLast},
    {"axpy", Axpy},
    {"mergeadd mergesum add_n addn accumulaten accumulate_n", "mergeadd", kLast},
    {"mergeavg", "mergeavg", kLast},
    {"mergemax MergeMax", "mergemax", kLast},
    {"mergemaxindex MergeMaxIndex", MergeMaxIndex},

    {"equals equal", "equals"},
    {"not_equals", "not_equals"},
    {"less", "less"},
    {"less_equal", "less_equal"},
    {"greater", "greater"},
    {"greater_equal", "greater_equal"},
    {"boolean_and", "boolean_and"},
    {"boolean_or", "boolean_or"},
    {"boolean_xor", "boolean_xor"},
    {"boolean_not", "boolean_not"},
    {"bitwise_and", "bitwise_and"},
    {"bitwise_or", "bitwise_or"},
    {"bitwise_xor", "bitwise_xor"},
    {"toggle_bits", "toggle_bits"},
    {"shift_bits", "shift_bits"},
    {"rshift_bits", "rshift_bits"},
    {"select", Select},
    {"Where", SelectOrFind},
    {"Assert", Assert},
    {"noop", Noop},

    {"identity linear", "identity", kLast},
    {"stop_gradient StopGradient", "stop_gradient"},
    {"Floor floor", "floor"},
    {"rint", "round"},
    {"Log1p log1p", "log1p"},
    {"square", "square"},
    {"cube", Cube, kLast},
    {"clipbyvalue ClipByValue", ClipByValue},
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
};

constexpr OpType kSame = OpType::TransformSame;
constexpr OpType kStrict = OpType::TransformStrict;
constexpr OpType kScalar = OpType::Scalar;
constexpr OpType kSpread = OpType::Broadcast;

// A number of -1 leaves an op to be found by its name only.
constexpr LegacyRule kLegacy[] = {
    {kSame, 0, "abs", "abs"},
    {kSame, 1, "sign", "sign"},
    {kSame, 3, "neg", "neg"},
    {kSame, 4, "round", Round},
    {kSame, 5, "timesoneminus", +[](Value x) { return x * (1 - x); }},
    {kSame, 6, "cube", Cube},
    {kSame, 7, "oneminus", +[](Value x) { return 1 - x; }},
    {kSame, 11, "reciprocal", "reciprocal"},
    {kSame, 12, "square", "square"},
    {kSame, 15, "fmod", "truncatemod"},
    {kSame, 17, "ceil", "ceil"},
    {kSame, 18, "floor", "floor"},
    {OpType::TransformFloat, -1, "sqrt", "sqrt"},
    {OpType::TransformFloat, -1, "rsqrt", "rsqrt"},
    {OpType::TransformBool, -1, "isinf", "isinf"},
    {OpType::TransformBool, -1, "isnan", "isnan"},
    {OpType::TransformBool, -1, "isfinite", "isfinite"},
    {OpType::TransformBool, -1, "bool_not not", "boolean_not"},

    {kStrict, 4, "tanhderivative", Slope<kTanh>},
    {kStrict, 6, "sigmoidderivative", Slope<kSigmoid>},
    {kStrict, 7, "softsignderivative", Slope<kSoftsign>},
    {kStrict, 9, "seluderivative", Slope<kSelu>},
    {kStrict, 10, "hard_sigmoidderivative", Slope<kHardSigmoid>},
    {kStrict, 13, "swishderivative", Slope<kSwish>},
    {kStrict, -1, "mishderivative", Slope<kMish>},
    {kStrict, 21, "cubederivative", +[](Value x) { return 3 * x * x; }},
    {kStrict, 22, "cos", "cos"},
    {kStrict, 23, "exp", "exp"},
    {kStrict, 24, "log", "log"},
    {kStrict, 26, "sigmoid", "sigmoid"},
    {kStrict, 27, "sin", "sin"},
    {kStrict, 28, "softplus", "softplus"},
    {kStrict, 29, "tanh", "tanh"},
    {kStrict, 30, "acos", "acos"},
    {kStrict, 31, "asin", "asin"},
    {kStrict, 32, "atan", "atan"},
    {kStrict, 33, "hardtanh", HardTanh},
    {kStrict, 34, "softsign", "softsign"},
    {kStrict, 35, "elu", Elu},
    {kStrict, 36, "hard_sigmoid", "hardsigmoid"},
    {kStrict, 37, "rational_tanh", RationalTanh},
    {kStrict, 38, "rectified_tanh", RectifiedTanh},
    {kStrict, 39, "sinh", "sinh"},
    {kStrict, 40, "cosh", "cosh"},
    {kStrict, 41, "tan", "tan"},
    {kStrict, 42, "selu", "selu"},
    {kStrict, 43, "swish", "swish"},
    {kStrict, 44, "log1p", "log1p"},
    {kStrict, 45, "erf", "erf"},
    {kStrict, 46, "acosh", "acosh"},
    {kStrict, 47, "asinh", "asinh"},
    {kStrict, 48, "rint", "round"},
    {kStrict, 49, "logsigmoid", LogSigmoid},
    {kStrict, 50, "erfc", "erfc"},
    {kStrict, 51, "expm1", "expm1"},
    {kStrict, 52, "atanh", "atanh"},
    {kStrict, 53, "gelu", SigmoidGelu},
    {kStrict, 55, "precise_gelu", PreciseGelu},
    {kStrict, -1, "mish", "mish"},

    {kScalar, 0, "add_scalar", "add"},
    {kScalar, 1, "sub_scalar", "subtract"},
    {kScalar, 2, "mul_scalar", "multiply"},
    {kScalar, 3, "div_scalar", "divide"},
    {kScalar, 4, "rdiv_scalar", ReverseDivide},
    {kScalar, 5, "rsub_scalar", ReverseSubtract},
    {kScalar, 6, "max_scalar", "maximum"},
    {kScalar, 13, "min_scalar", "minimum"},
    {kScalar, 14, "set_scalar", Assign},
    {kScalar, 18, "fmod_scalar", "truncatemod"},
    {kScalar, 31, "pow", "pow"},
    {kScalar, 32, "powderivative", PowSlope},
    {kScalar, 35, "leakyrelu", LeakyRelu},
    {kScalar, 37, "replace_nans", ReplaceNans},
    {kScalar, 38, "log_x", LogWithBase},
    {kScalar, 39, "relu", Relu},
    {kScalar, 40, "relu6", Relu6},
    {kScalar, 41, "step", Step},
    {OpType::ScalarBool, 0, "equals_scalar", "equals"},
    {OpType::ScalarBool, 1, "greaterthan_scalar", "greater"},
    {OpType::ScalarBool, 2, "lessthan_scalar", "less"},
    {OpType::ScalarBool, 4, "greaterthanorequal_scalar", "greater_equal"},
    {OpType::ScalarBool, 6, "notequals_scalar", "not_equals"},
    {OpType::ScalarBool, 11, "lessthanorequal_scalar", "less_equal"},

    {kSpread, 0, "broadcastadd", "add"},
    {kSpread, 1, "broadcastsub", "subtract"},
    {kSpread, 2, "broadcastmul", "multiply"},
    {kSpread, 3, "broadcastdiv", "divide"},
    {kSpread, 4, "broadcastrdiv", ReverseDivide},
    {kSpread, 5, "broadcastrsub", ReverseSubtract},
    {kSpread, 6, "broadcastcopy", Assign},
    {kSpread, 13, "broadcast_min", "minimum"},
    {kSpread, 14, "broadcast_max", "maximum"},
    {OpType::Pairwise, -1, "fmod", "truncatemod"},
    {OpType::PairwiseBool, -1, "and", "boolean_and"},
    {OpType::PairwiseBool, -1, "or", "boolean_or"},
    {OpType::PairwiseBool, -1, "xor", "boolean_xor"},
    {OpType::Random, 4, "linspace",
     +[](Translation& t) {
       return Apply("linspace", {t.Data(0), t.Data(1), t[2]});
     }},
};

}  // namespace

absl::Span<const CustomRule> MathsRules() { return kCustom; }
absl::Span<const LegacyRule> LegacyMathsRules() { return kLegacy; }

}  // namespace flatgrad::samediff
