// Element-wise ops, in their custom and their legacy forms.
#include <tuple>

#include "io/models/samediff/file/container.h"
#include "io/models/samediff/rules/axes.h"
#include "io/models/samediff/rules/rules.h"

namespace flatgrad::importers::samediff {
namespace {

// Halves round away from zero.
Value Round(Value x) {
  const Value whole = Apply("trunc", {x});
  return whole + Apply("trunc", {2 * (x - whole)});
}

// That of NaN is 0.
Value Sign(Value x) { return Apply("sign", {Where(Apply("equals", {x, x}), x, Like(x, 0))}); }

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
  return Apply("broadcast_to", {CastLike(y, x), ShapeOf(x)}, {{"both_ways", true}});
}
Value Step(Value x, Value cutoff) { return CastLike(Apply("greater", {x, cutoff}), x); }
Value ReplaceNans(Value x, Value y) { return Where(Apply("isnan", {x}), y, x); }
Value LogWithBase(Value x, Value base) { return Apply("log", {x}) / Apply("log", {base}); }
Value PowSlope(Value x, Value y) { return y * Apply("pow", {x, y + -1}); }
Value LinSpace(Translation& t) { return Apply("linspace", {t.Data(0), t.Data(1), t.Index(2)}); }
Value Axpy(Translation& t) { return (t.Has(2) ? t[2] : Like(t[0], t.Real(0, 1))) * t[0] + t[1]; }

// x * op(y), which is 0 wherever x is.
template <Word kOp>
Value Times(Value x, Value y) {
  return Apply("chain", {x, Apply(kOp.text, {y})});
}

Value MergeMaxIndex(Translation& t) {
  const Value position = Apply("mergemaxindex", t.Inputs(t.input_count()));
  return t.IntsFrom(0).empty() ? position : Cast(position, DTypeOfCode(t.Int(0)).value_or(kInt32));
}

Value TruncateModulo(Value x, Value y) {
  return CastLike(Apply("truncatemod", {Cast(x, kInt64), Cast(y, kInt64)}), x);
}
// x - floor(x / y) * y in x's dtype, in which the quotient of integers is already truncated.
Value Modulo(Translation& t) {
  const std::optional<DType> dtype = t.DTypeOf(0);
  return Apply(dtype && IsInteger(*dtype) ? "truncatemod" : "floormod",
               {t[0], CastLike(t[1], t[0])});
}
Value NearestRemainder(Value x, Value y) {
  const Value quotient = Apply("round", {Cast(x, kFloat64) / Cast(y, kFloat64)});
  return x - CastLike(quotient, x) * y;
}

// Rotates the bits of x, which turns them toward the top for a positive direction.
Value Rotate(Translation& t, int direction) {
  const std::optional<DType> dtype = t.DTypeOf(0);
  if (!dtype || !IsInteger(*dtype)) Unsupported("of something other than integers");
  const int bytes = SizeOf(*dtype);
  const DType word = bytes == 1 ? kUInt8 : bytes == 2 ? kUInt16 : bytes == 4 ? kUInt32 : kUInt64;
  const Value x = Cast(t[0], word);
  const Value count =
      Apply("floormod", {direction * Cast(t[1], kInt64), t.IntConstant(8 * int64_t{bytes})});
  return Cast(Apply("bitwise_or", {Apply("shift_bits", {x, Cast(count, word)}),
                                   Apply("rshift_bits", {x, Cast(8 * bytes - count, word)})}),
              *dtype);
}

// Whether x and the bound meet libnd4j's condition of that number.
Value Meets(Value x, Value bound, double tolerance, double mode) {
  if (mode == 0 || mode == 1) {
    return Apply(mode == 0 ? "less_equal" : "greater", {Abs(x - bound), Like(x, tolerance)});
  }
  if (mode == 8 || mode == 9 || mode == 14 || mode == 15) {
    const Value test = Apply(mode == 8   ? "isinf"
                             : mode == 9 ? "isnan"
                                         : "isfinite",
                             {Cast(x, kFloat64)});
    return mode == 15 ? Apply("boolean_not", {test}) : test;
  }
  constexpr std::tuple<int, const char*, bool> kComparisons[] = {
      {2, "less", false},          {3, "greater", false},     {4, "less_equal", false},
      {5, "greater_equal", false}, {6, "less", true},         {7, "greater", true},
      {10, "equals", false},       {11, "not_equals", false}, {12, "greater_equal", true},
      {13, "less_equal", true}};
  for (const auto& [known, op, absolute] : kComparisons) {
    if (mode == known) return Apply(op, {absolute ? Abs(x) : x, bound});
  }
  Unsupported("with the condition ", mode);
}
// The reals are a number to compare with and a tolerance, both taken in x's dtype, and the
// condition.
Value Matches(Translation& t) { return Meets(t[0], Like(t[0], t.Real(0)), t.Real(1), t.Real(2)); }

// The elements that meet the condition with one number, and their count.
Values Choose(Translation& t) {
  constexpr double kTolerance = 1e-5;  // libnd4j's.
  const Value x = Reshape(t[0], {-1});
  const Value bound = Reshape(t.RealFrom(1, 0, x), {});
  const Value chosen =
      Apply("compress", {x, Meets(x, bound, kTolerance, static_cast<double>(t.Int(0)))});
  return {chosen, Apply("size", {chosen})};
}

Value CountMatches(Translation& t) { return Axes(t, 1).Sum(Cast(Matches(t), kInt64)); }

// Whether each element compares so with the next.
Value Ordered(Value x, const char* comparison) {
  const Value flat = Reshape(x, {-1});
  const Value earlier = Apply("slice", {flat}, {{"starts", 0}, {"ends", -1}});
  const Value later = Apply("slice", {flat}, {{"starts", 1}, {"ends", kMaxElements}});
  return Apply("reduce_all", {Apply(comparison, {earlier, later})});
}

// A condition with fewer axes than the choices runs along their first ones.
Value Select(Translation& t) {
  const Value sizes = Concat({ShapeOf(t[0]), Apply("ones_like", {ShapeOf(t[1])})}, 0);
  const Value rank = Apply("maximum", {ShapeOf(ShapeOf(t[0])), ShapeOf(ShapeOf(t[1]))});
  const Value shape = Apply("slice", {sizes, t.IntsConstant({0}), rank});
  return Where(Apply("reshape", {t[0], shape}), t.Data(1), t.Data(2));
}
// With a condition alone, the coordinates where it holds, one element to a row.
Value SelectOrFind(Translation& t) {
  return t.Has(1) ? Select(t) : Apply("transpose", {Apply("nonzero", {t[0]})});
}

Value Assert(Translation& t) {
  t.IgnoreOtherInputs();  // They are its message.
  return Apply("assert", {t[0]});
}
Value CheckNumerics(Translation& t) {
  t.IgnoreOtherInputs();
  return Apply("assert", {Apply("isfinite", {t[0]}), t[0]},
               {{"message", "it holds a NaN or an infinity"}});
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
    {"mod", Modulo, kLast},
    {"reversemod", +[](Value x, Value y) { return TruncateModulo(y, x); }, kLast},
    {"xdivy", Times<"reciprocal">},
    {"xlogy", Times<"log">},
    {"xlog1py", Times<"log1p">},
    {"squaredsubtract squareddifference", "squaredsubtract", kLast},
    {"maximum", "maximum", kLast},
    {"minimum", "minimum", kLast},
    {"Pow pow", "pow", kLast},
    {"tf_atan2", "atan2"},
    {"assign set copy", Assign, kLast},
    {"axpy", Axpy},
    {"apply_sgd ApplyGradientDescent",
     +[](Translation& t) { return t[0] - t.RealFrom(2, 0, t[0]) * t[1]; }},
    {"mergeadd mergesum add_n addn accumulaten accumulate_n", "mergeadd", kLast},
    {"mergeavg", "mergeavg", kLast},
    {"mergemax MergeMax", "mergemax", kLast},
    {"mergemaxindex MergeMaxIndex", MergeMaxIndex},

    {"equals equal eq_scalar", "equals"},
    {"not_equals neq_scalar", "not_equals"},
    {"less lt_scalar", "less"},
    {"less_equal lte_scalar", "less_equal"},
    {"greater gt_scalar", "greater"},
    {"greater_equal gte_scalar", "greater_equal"},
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
    {"cyclic_shift_bits", +[](Translation& t) { return Rotate(t, 1); }},
    {"cyclic_rshift_bits", +[](Translation& t) { return Rotate(t, -1); }},
    {"is_non_decreasing", +[](Value x) { return Ordered(x, "less_equal"); }},
    {"is_strictly_increasing", +[](Value x) { return Ordered(x, "less"); }},
    {"choose", Choose},
    {"select", Select},
    {"Where", SelectOrFind},
    {"Assert", Assert},
    {"check_numerics", CheckNumerics},
    {"noop", Noop},

    {"identity linear", "identity", kLast, Role::kIdentity},
    {"stop_gradient StopGradient", "stop_gradient"},
    {"Floor floor", "floor"},
    {"rint", "round"},
    {"Log1p log1p", "log1p"},
    {"square", "square"},
    {"clipbyvalue ClipByValue", ClipByValue},
};

constexpr LegacyRule kLegacy[] = {
    {kSame, 0, "abs", "abs"},
    {kSame, 1, "sign", Sign},
    {kSame, 3, "neg", "neg"},
    {kSame, 4, "round", Round},
    {kSame, 5, "timesoneminus", +[](Value x) { return x * (1 - x); }},
    {kSame, 7, "oneminus", +[](Value x) { return 1 - x; }},
    {kSame, 11, "reciprocal", "reciprocal"},
    {kSame, 12, "square", "square"},
    {kSame, -1, "fmod", "truncatemod"},
    {kSame, -1, "remainder", NearestRemainder},
    {kSame, 21, "copy identity",
     +[](Translation& t) { return t.Has(1) ? Assign(t[0], t[1]) : t[0]; }},
    {kSame, 17, "ceil", "ceil"},
    {kSame, 18, "floor", "floor"},
    {OpType::TransformFloat, 1, "sqrt", "sqrt"},
    {OpType::TransformFloat, 3, "rsqrt", "rsqrt"},
    {OpType::TransformBool, 1, "isinf", "isinf"},
    {OpType::TransformBool, 2, "isnan", "isnan"},
    {OpType::TransformBool, 3, "isfinite", "isfinite"},
    {OpType::TransformBool, 7, "bool_not not", "boolean_not"},

    {OpType::TransformBool, 5, "match_condition_transform", Matches},
    {OpType::TransformBool, -1, "and boolean_and", "boolean_and"},
    {OpType::TransformBool, -1, "or boolean_or", "boolean_or"},
    {OpType::TransformBool, -1, "xor boolean_xor", "boolean_xor"},
    {OpType::ReduceLong, 2, "match_condition", CountMatches},

    {kStrict, 8, "tanderivative",
     +[](Value x) { return Apply("square", {Apply("tan", {x})}) + 1; }},
    {kStrict, 22, "cos", "cos"},
    {kStrict, 23, "exp", "exp"},
    {kStrict, 24, "log", "log"},
    {kStrict, 27, "sin", "sin"},
    {kStrict, 30, "acos", "acos"},
    {kStrict, 31, "asin", "asin"},
    {kStrict, 32, "atan", "atan"},
    {kStrict, 39, "sinh", "sinh"},
    {kStrict, 40, "cosh", "cosh"},
    {kStrict, 41, "tan", "tan"},
    {kStrict, 44, "log1p", "log1p"},
    {kStrict, 45, "erf", "erf"},
    {kStrict, 46, "acosh", "acosh"},
    {kStrict, 47, "asinh", "asinh"},
    {kStrict, 48, "rint", "round"},
    {kStrict, 50, "erfc", "erfc"},
    {kStrict, 51, "expm1", "expm1"},
    {kStrict, 52, "atanh", "atanh"},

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
    {kScalar, 17, "remainder_scalar", NearestRemainder},
    {kScalar, 31, "pow", "pow"},
    {kScalar, 32, "powderivative", PowSlope},
    {kScalar, 37, "replace_nans", ReplaceNans},
    {kScalar, 38, "log_x", LogWithBase},
    {kScalar, 41, "step", Step},
    {OpType::ScalarBool, 0, "equals_scalar", "equals"},
    {OpType::ScalarBool, 1, "greaterthan_scalar", "greater"},
    {OpType::ScalarBool, 2, "lessthan_scalar", "less"},
    {OpType::ScalarBool, 4, "greaterthanorequal_scalar", "greater_equal"},
    {OpType::ScalarBool, 6, "notequals_scalar", "not_equals"},
    {OpType::ScalarBool, 11, "lessthanorequal_scalar", "less_equal"},

    {OpType::Pairwise, -1, "fmod", "truncatemod"},
    {OpType::PairwiseBool, -1, "and", "boolean_and"},
    {OpType::PairwiseBool, -1, "or", "boolean_or"},
    {OpType::PairwiseBool, -1, "xor", "boolean_xor"},
    {OpType::Random, 4, "linspace", LinSpace},
};

}  // namespace

RuleTable MathsRules() { return {kCustom, kLegacy}; }

}  // namespace flatgrad::importers::samediff
