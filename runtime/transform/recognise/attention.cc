// softmax(q k' * scale + mask) v, where either factor may carry a scale of its own.
#include <cmath>
#include <limits>

#include "ops/language/tracer.h"
#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;

// For a value that does not vary. A partner traces every operand, which would hide the number.
std::optional<double> NumberIn(Expr x) { return x.tracer().Wrap(x.value()).Uniform(); }

// A value that may be another times a number, or over one.
struct Scaled {
  ValueId value = kNoValue;
  ValueId left = kNoValue;  // The operands of the product or quotient, if it is one.
  ValueId right = kNoValue;
  bool divides = false;
  bool left_varies = true;
  bool right_varies = true;

  // The value without its number, which joins `scale`.
  Expr Split(const Values& values, double& scale) const {
    const Expr whole = values.at(value);
    const bool swaps = !divides && !left_varies && NumberIn(values.at(left));
    if (!swaps && right_varies) return whole;
    const Expr x = values.at(swaps ? right : left);
    const std::optional<double> number = NumberIn(values.at(swaps ? left : right));
    if (!number || x.type() != whole.type()) return whole;
    scale *= divides ? 1 / *number : *number;
    return x;
  }
};

Scaled TakeScaled(Match& match, ValueId value) {
  const Node* quotient = match.TakeUnshared(value, {"divide"}, 2);
  const Node* node = quotient != nullptr ? quotient : match.TakeUnshared(value, {"multiply"}, 2);
  if (node == nullptr) return {value};
  const ValueId left = node->inputs[0];
  const ValueId right = node->inputs[1];
  return {value, left, right, quotient != nullptr, match.Varies(left), match.Varies(right)};
}

struct Attention {
  Scaled q;
  Scaled k;
  bool keys_in_rows = false;  // The product transposes them.
  ValueId product = kNoValue;
  Scaled scores;
  ValueId mask = kNoValue;
  ValueId softmax = kNoValue;
  int64_t axis = -1;
  ValueId zero = kNoValue;     // Stands in for NaN after the softmax, in PyTorch's export.
  ValueId guarded = kNoValue;  // The softmax after that.
  ValueId weights = kNoValue;  // The same after ops that may do nothing.
  ValueId v = kNoValue;

  static const Node* TakeProduct(Match& match, ValueId value, const Attrs& attrs = {}) {
    const Node* node = nullptr;
    const bool plain = match.Try([&] {
      node = match.Take(value, {"matmul"}, 2);
      return node != nullptr && node->attrs == attrs;
    });
    return plain ? node : nullptr;
  }

  bool TakeScores(Match& match, ValueId value) {
    scores = TakeScaled(match, value);
    for (const ValueId candidate : {scores.value, scores.left, scores.right}) {
      const Node* node = TakeProduct(match, candidate);
      keys_in_rows = node == nullptr;
      if (keys_in_rows) node = TakeProduct(match, candidate, {{"transpose_b", true}});
      if (node == nullptr) continue;
      product = candidate;
      q = TakeScaled(match, node->inputs[0]);
      k = TakeScaled(match, node->inputs[1]);
      return true;
    }
    return false;
  }

  bool Take(Match& match, ValueId result) {
    const Node* last = TakeProduct(match, result);
    if (last == nullptr) return false;
    guarded = weights = last->inputs[0];
    v = last->inputs[1];
    for (const Node* idle;
         match.pieces().size() < 8 &&
         (idle = match.Take(guarded, {OpKind::kCopyOrCast, OpKind::kDropout})) != nullptr;) {
      guarded = idle->inputs[0];
    }
    softmax = guarded;
    if (const Node* where = match.Take(guarded, {"where"}, 3)) {
      const Node* is_nan = match.Take(where->inputs[0], {"isnan"});
      zero = where->inputs[1];
      softmax = where->inputs[2];
      if (is_nan == nullptr || is_nan->inputs[0] != softmax || match.Varies(zero)) return false;
    }
    const Node* node = match.Take(softmax, {"softmax"});
    const Attr given = node != nullptr ? AttrOr(*node, "axis", -1) : Attr(false);
    if (given.type() != AttrType::kInt) return false;
    axis = given.AsInt();
    return match.Try([&] { return TakeScores(match, node->inputs[0]); }) ||
           match.TakeEitherWay(node->inputs[0], "add", [&](ValueId left, ValueId right) {
             mask = right;
             return TakeScores(match, left);
           });
  }

  // The fused op gives zeros for a query that the mask blinds, where a bare softmax gives NaN.
  Expr Mask(const Values& values) const {
    Expr given = values.at(mask);
    if (zero != kNoValue) return given;
    if (given.rank() == 0) given = ExpandDims(given, 0);
    const Expr blind = Equal(Max(StopGradient(given), {-1}, /*keep_dims=*/true),
                             -std::numeric_limits<double>::infinity());
    return Where(blind, std::numeric_limits<double>::quiet_NaN(), given);
  }

  Expr operator()(const Values& values) const {
    double scale = 1;
    const Expr raw = values.at(product);
    const Expr queries = q.Split(values, scale);
    const Expr keys = k.Split(values, scale);
    const Expr probabilities = values.at(softmax);
    if (scores.Split(values, scale).value() != raw.value() || !std::isnormal(scale)) return {};
    for (const Expr x : {queries, keys, values.at(v)}) {
      if (x.rank() < 2 || x.dtype() != kFloat32) return {};
    }
    if (probabilities.type() != raw.type() || raw.Axis(axis) != raw.rank() - 1 ||
        values.at(weights).value() != values.at(guarded).value() ||
        values.at(guarded).type() != raw.type() ||
        (zero != kNoValue && NumberIn(values.at(zero)) != 0.0) ||
        (mask != kNoValue && values.at(mask).dtype() != kFloat32)) {
      return {};
    }
    return ops::Apply("attention",
                      {queries, keys_in_rows ? keys : SwapAxes(keys, -1, -2), values.at(v),
                       mask != kNoValue ? Mask(values) : Expr()},
                      {{"scale", scale}});
  }
};

}  // namespace

Fusion MatchAttention(Match& match, ValueId result) {
  Attention attention;
  return attention.Take(match, result) ? Fusion(attention) : Fusion();
}

}  // namespace flatgrad::runtime
