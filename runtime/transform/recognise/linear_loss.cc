// The next-token loss, with the layer that makes its logits. As one op, it holds only some rows of
// those at a time, and skips the rows whose label is ignored.
#include <algorithm>

#include "runtime/transform/recognise/match.h"
#include "runtime/transform/values/next_tokens.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;

constexpr int64_t kLeastClasses = 1024;  // With fewer, the logits weigh no more than any layer.
// Each chunk of rows reads all the weights twice, and where they train it also adds to their whole
// gradient. These counts keep that to about a tenth of its time.
constexpr int64_t kRows = 128;
constexpr int64_t kRowsIfTrained = 256;

struct Logits {
  bool Take(Match& match, ValueId value) {
    // From the end: rearranging, scaling, and a tanh that caps them.
    for (int step = 0; step < Walk::kMostSteps; ++step) {
      chain.push_back(value);
      const auto take_factor = [&](ValueId x, ValueId factor, bool divides) {
        const std::optional<double> number = match.Number(factor);
        if (!number) return false;
        scale = divides ? scale / *number : scale * *number;
        value = x;
        return true;
      };
      const auto take_divisor = [&] {
        const Node* node = match.Take(value, {"divide"}, 2);
        return node != nullptr && take_factor(node->inputs[0], node->inputs[1], true);
      };
      if (const Node* view = match.Take(value, {OpKind::kSameOrder, "as_float"})) {
        value = view->inputs[0];
      } else if (const Node* tanh = cap ? nullptr : match.Take(value, {"tanh"})) {
        cap = std::exchange(scale, 1);
        value = tanh->inputs[0];
      } else if (!match.Try(take_divisor) &&
                 !match.TakeEitherWay(value, "multiply", [&](ValueId x, ValueId factor) {
                   return take_factor(x, factor, false);
                 })) {
        return TakeTerm(match, value, /*depth=*/0) && !products.empty();
      }
    }
    return false;
  }

  // A sum of a layer's product, an adapter's and a bias.
  bool TakeTerm(Match& match, ValueId value, int depth) {
    if (const Node* sum = depth < 2 ? match.Take(value, {"add"}, 2) : nullptr) {
      return TakeTerm(match, sum->inputs[0], depth + 1) &&
             TakeTerm(match, sum->inputs[1], depth + 1);
    }
    const Node* product = match.Take(value, {"matmul", "gemm"}, 2);
    if (product == nullptr) return std::exchange(bias, value) == kNoValue;
    products.push_back(*product);
    trains |= products.size() == 1 && match.Varies(product->inputs[1]);
    return !TypedAttr(*product, "transpose_a", false).AsBool() &&
           TypedAttr(*product, "alpha", 1.0).AsFloat() == 1 &&
           TypedAttr(*product, "beta", 1.0).AsFloat() == 1 &&
           (OperandOf(*product, 2) == kNoValue ||
            std::exchange(bias, product->inputs[2]) == kNoValue);
  }

  std::vector<ValueId> chain;  // The logits, and the values before them.
  std::vector<Node> products;
  ValueId bias = kNoValue;
  double scale = 1;
  std::optional<double> cap;
  bool trains = false;  // The first product's weights do.
};

// What a mean divides by. `x` starts with the operands of linear_cross_entropy.
Expr TotalWeight(const Node& loss, ops::ExprSpan x, DType dtype) {
  const Expr labels = Cast(x[0], kInt64);
  const Attr* ignored = loss.attrs.Find("ignore_index");
  const Expr counts = ignored != nullptr ? NotEqual(labels, IntConstant(labels, ignored->AsInt()))
                                         : Full(labels, {kBool, labels.shape()}, 1);
  Expr weights = Cast(counts, dtype);
  if (x[2]) weights = weights * ops::Apply("gather", {x[2], Where(counts, labels, 0)});
  return SumAll(x[1] ? weights * x[1] : weights);
}

Expr Fuse(const Node& loss, const Logits& logits, const Values& values) {
  const auto at = [&](ValueId value) { return value == kNoValue ? Expr() : values.at(value); };
  const Expr scores = at(loss.inputs[0]);
  const auto is_float = [&](ValueId value) { return IsFloat(at(value).dtype()); };
  if (scores.rank() != 2 || scores.dim(1) < kLeastClasses || scores.dtype() != kFloat32 ||
      !std::ranges::all_of(logits.chain, is_float)) {
    return {};
  }
  const int64_t rows = scores.dim(0);
  const int64_t classes = scores.dim(1);
  Expr bias = at(logits.bias);
  if (bias && (bias.size() != classes || bias.dim(-1) != classes)) return {};
  if (bias) bias = Reshape(bias, {classes});
  ops::Exprs x = {at(loss.inputs[1]), at(OperandOf(loss, 3)), at(OperandOf(loss, 2)), bias};
  for (const Node& product : logits.products) {
    const Expr left = at(product.inputs[0]);
    Expr right = at(product.inputs[1]);
    if (right.rank() != 2 || at(product.outputs[0]).size() != scores.size()) return {};
    if (AttrOr(product, "transpose_b", false).AsBool()) right = Transpose(right, {1, 0});
    if (right.dim(1) != classes) return {};
    x.insert(x.end(), {Reshape(left, {rows, right.dim(0)}), right});
  }
  for (Expr& operand : absl::MakeSpan(x).subspan(1)) {
    if (operand) operand = Cast(operand, kFloat32);
  }
  Attrs attrs = loss.attrs;
  attrs.Erase("reduction");
  attrs.Set("rows", logits.trains ? kRowsIfTrained : kRows);
  attrs.Set("scale", logits.scale);
  if (logits.cap) attrs.Set("cap", *logits.cap);
  const Expr sum = ops::Apply("linear_cross_entropy", x, attrs);
  return AttrOr(loss, "reduction", "mean") == "sum" ? sum : sum / TotalWeight(loss, x, kFloat32);
}

}  // namespace

Fusion MatchLinearLoss(Match& match, ValueId result) {
  const Node* loss = match.Take(result, {"softmax_cross_entropy"}, 2);
  Logits logits;
  if (loss == nullptr || !AreNextTokens(match.walk(), loss->inputs[1]) ||
      TypedAttr(*loss, "reduction", "mean") == "none" || !logits.Take(match, loss->inputs[0])) {
    return {};
  }
  return [loss = *loss, logits](const Values& values) { return Fuse(loss, logits, values); };
}

}  // namespace flatgrad::runtime
