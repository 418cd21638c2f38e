// Comparisons, logic on truth values and bits, and choosing by a condition.
#include <cmath>

#include "ops/language/emit.h"
#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

using enum ElementOp;

// An op whose result has no gradient.
struct Discrete {
  const char* name;
  const char* doc;
  Expr (*expand)(const Call&);
  const char* sample;
};

void AddAll(OpRegistry& registry, const std::vector<Port>& inputs, DTypes dtypes,
            std::initializer_list<Discrete> ops) {
  for (const Discrete& op : ops) {
    registry.Add({
        .name = op.name,
        .doc = op.doc,
        .inputs = inputs,
        .dtypes = dtypes,
        .no_gradient = true,
        .expand = op.expand,
        .samples = {op.sample},
    });
  }
}

Expr IsInfinite(const Call& call) {
  const Expr x = call[0];
  const Expr never = Full(x, {kBool, x.shape()}, 0);
  if (!IsFloat(x.dtype())) return never;
  return Or(call.Bool("positive") ? Equal(x, HUGE_VAL) : never,
            call.Bool("negative") ? Equal(x, -HUGE_VAL) : never);
}

Expr InvertBits(const Call& call) {
  const Expr ones = call.Constant(Tensor::FromInts({call[0].dtype(), {}}, {-1}));
  return EmitElement(kXor, {call[0], ones});
}

}  // namespace

void AddLogicOps(OpRegistry& registry) {
  AddAll(registry, {Setting("x"), Setting("y")}, kAllTypes,
         {{"equals", "x == y.", Elementwise<kEqual>, "[2]{0,1} []{1} -> bool[2]{0,1}"},
          {"not_equals", "x != y.", Elementwise<kNotEqual>, "[2]{0,1} []{1} -> bool[2]{1,0}"},
          {"less", "x < y.", Elementwise<kLess>, "[3]{0,1,2} []{1} -> bool[3]{1,0,0}"},
          {"less_equal", "x <= y.", Elementwise<kLessEqual>, "[3]{0,1,2} []{1} -> bool[3]{1,1,0}"},
          {"greater", "x > y.", [](const Call& call) { return call[0] > call[1]; },
           "[3]{0,1,2} []{1} -> bool[3]{0,0,1}"},
          {"greater_equal", "x >= y.", [](const Call& call) { return call[0] >= call[1]; },
           "[3]{0,1,2} []{1} -> bool[3]{0,1,1}"}});
  AddAll(registry, {Setting("x")}, kNumbers,
         {{"isnan", "Whether x is NaN.", [](const Call& call) { return IsNan(call[0]); },
           "[3]{1,nan,inf} -> bool[3]{0,1,0}"},
          {"isfinite", "Whether x is neither infinite nor NaN.",
           [](const Call& call) { return Equal(call[0] - call[0], 0); },
           "[3]{1,nan,inf} -> bool[3]{1,0,0}"}});
  registry.Add({
      .name = "isinf",
      .doc = "Whether x is an infinity of a sign that is asked for.",
      .inputs = {Setting("x")},
      .attrs = {{"positive", true}, {"negative", true}},
      .dtypes = kNumbers,
      .no_gradient = true,
      .expand = IsInfinite,
      .samples = {"[3]{-inf,nan,inf} -> bool[3]{1,0,1}",
                  "[3]{-inf,1,inf} negative=false -> bool[3]{0,0,1}"},
  });
  AddAll(registry, {Condition("x"), Condition("y")}, kAllTypes,
         {{"boolean_and", "Whether both are non-zero.", Elementwise<kAnd>,
           "[3]{0,1,2} [3]{1,0,1} -> bool[3]{0,0,1}"},
          {"boolean_or", "Whether either is non-zero.", Elementwise<kOr>,
           "[3]{0,1,0} [3]{1,0,0} -> bool[3]{1,1,0}"},
          {"boolean_xor", "Whether just one is non-zero.", Elementwise<kXor>,
           "[3]{0,1,2} [3]{1,0,1} -> bool[3]{1,1,0}"}});
  AddAll(registry, {Condition("x")}, kAllTypes,
         {{"boolean_not", "Whether x is zero.", InvertBits, "[2]{0,3} -> bool[2]{1,0}"}});
  AddAll(registry, {"x", "y"}, kIntegers,
         {{"bitwise_and", "x & y.", Elementwise<kAnd>, "[1]{12} [1]{10} -> [1]{8}"},
          {"bitwise_or", "x | y.", Elementwise<kOr>, "[1]{12} [1]{10} -> [1]{14}"},
          {"bitwise_xor", "x ^ y.", Elementwise<kXor>, "[1]{12} [1]{10} -> [1]{6}"},
          {"shift_bits", "x << y; a count outside the width shifts every bit out.",
           Elementwise<kShiftLeft>, "[2]{3,3} [2]{2,64} -> [2]{12,0}"},
          {"rshift_bits", "x >> y, keeping the sign.", Elementwise<kShiftRight>,
           "[2]{12,-8} [2]{2,1} -> [2]{3,-4}"}});
  AddAll(registry, {"x"}, kIntegers,
         {{"toggle_bits", "~x.", InvertBits, "[2]{0,5} -> [2]{-1,-6}"}});
  registry.Add({
      .name = "where",
      .synonyms = {"select"},
      .doc = "x where the condition holds, else y. The branch not taken gets a zero gradient.",
      .inputs = {Condition("condition"), "x", "y"},
      .dtypes = kAllTypes,
      .expand = Elementwise<kSelect>,
      .bp =
          [](const Backward& b) {
            return Exprs{Expr(), Where(b[0], b.upstream(), 0), Where(b[0], 0, b.upstream())};
          },
      .samples = {"bool[2,1]{1,0} [2]{1,2} []{7} -> [2,2]{1,2,7,7}", "bool[19]~0..1 [3,19] [3,1]"},
  });
  registry.Add({
      .name = "pass_if_greater",
      .doc = "value where x > threshold, else 0. Only value has a gradient.",
      .inputs = {"x", "threshold", "value"},
      .dtypes = kNumbers,
      .internal = true,
      .expand = Elementwise<kPassIfGreater>,
      .bp =
          [](const Backward& b) {
            return Exprs{Expr(), Expr(), PassIfGreater(b[0], b[1], b.upstream())};
          },
      .samples = {"[2]{1,3} []{2} [2]{5,6} -> [2]{0,6}"},
  });
}

}  // namespace flatgrad::ops
