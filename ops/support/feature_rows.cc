#include "ops/support/feature_rows.h"

#include <limits>
#include <numbers>

namespace flatgrad::ops {
namespace {

// The normal quantile, by the closed form of Winitzki that ONNX's reference and ONNX Runtime use.
Expr Probit(Expr p) {
  constexpr double kShape = 0.147;
  const Expr x = 2 * p - 1;
  const Expr log = Log1p(-Square(x));
  const Expr half = 2 / (std::numbers::pi * kShape) + log / 2;
  return Sign(x) * Sqrt(2 * (Sqrt(Square(half) - log / kShape) - half));
}

}  // namespace

Expr FeatureRows(Expr x) {
  Require(x.rank() == 1 || x.rank() == 2, "x must be [rows, features], but is ", ToString(x));
  return WithRank(x, 2);
}

Expr TableFor(Expr rows, Expr table, const char* name) {
  const int64_t features = rows.dim(1);
  Require(features > 0 && table.size() % features == 0, "there are ", table.size(), " ", name,
          ", which do not fit the ", features, " features of x");
  return Reshape(table, {table.size() / features, features});
}

Expr PostTransform(const Call& call, Expr scores) {
  switch (
      call.Choice("post_transform", {"NONE", "LOGISTIC", "SOFTMAX", "PROBIT", "SOFTMAX_ZERO"})) {
    case 0:
      return scores;
    case 1:
      return Sigmoid(scores);
    case 2:
      return Softmax(scores, -1);
    case 3:
      return Probit(scores);
    default:  // A score of 0 stays 0.
      const Expr zero = Abs(scores) <= 1e-7;
      return Where(zero, 0, Softmax(Where(zero, std::numeric_limits<float>::lowest(), scores), -1));
  }
}

Expr BestLabels(Expr scores, IntSpan labels) {
  const Expr best = Apply("argmax", {scores}, {{"axis", 1}});
  return Apply("gather", {IntsConstant(best, labels), best});
}

}  // namespace flatgrad::ops
