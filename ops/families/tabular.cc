// The steps of classical pipelines over rows of features, as ONNX's ai.onnx.ml defines them.
#include "ops/language/registry.h"
#include "ops/support/feature_rows.h"
#include "ops/support/search.h"

namespace flatgrad::ops {
namespace {

Expr ScaleFeatures(const Call& call) {
  const Expr centred = call[1] ? call[0] - call[1] : call[0];
  return call[2] ? centred * call[2] : centred;
}

Expr NormalizeRows(const Call& call) {
  const Expr x = call[0];
  constexpr const char* kReductions[] = {"reduce_max", "reduce_max", "reduce_norm1",
                                         "reduce_norm2"};
  const int choice = call.Choice("norm", {"HIGHEST", "MAX", "L1", "L2"});
  const Expr norm =
      Apply(kReductions[choice], {choice == 0 ? x : Abs(x)}, {{"axes", -1}, {"keep_dims", true}});
  return x / Where(Equal(norm, 0), 1, norm);
}

// The coefficients are the rows of a matrix [targets, features], flattened.
Expr LinearScores(const Call& call) {
  const Expr x = FeatureRows(call[0]);
  return Apply("gemm", {x, TableFor(x, call[1], "coefficients"), call[2]}, {{"transpose_b", true}});
}

Expr LinearRegressor(const Call& call) {
  const Expr scores = LinearScores(call);
  Require(scores.dim(1) == call.Int("targets"), "the coefficients give ", scores.dim(1),
          " targets for x ", ToString(call[0]), ", but there should be ", call.Int("targets"));
  return PostTransform(call, scores);
}

Exprs LinearClassifier(const Call& call) {
  Ints labels = call.IntList("labels");
  Expr scores = LinearScores(call);
  if (scores.dim(1) == 1 && labels.size() == 2) {
    scores = Concat({call.String("post_transform") == "PROBIT" ? 1 - scores : -scores, scores}, 1);
  }
  Require(scores.dim(1) == std::ssize(labels) && labels.size() > 1, "the coefficients give ",
          scores.dim(1), " scores for x ", ToString(call[0]), ", but there are ", labels.size(),
          " labels. There must be two or more, and a score for each.");
  return {BestLabels(scores, labels), PostTransform(call, scores)};
}

Expr SelectFeatures(Expr x, Expr indices) {
  const Expr rows = x.rank() == 1 ? ExpandDims(x, 0) : x;
  return Apply("gather", {rows, Reshape(indices, {indices.size()})}, {{"axis", -1}});
}

Expr Impute(Expr x, Expr imputed, Expr replaced) {
  return Where(Matches(x, Cast(replaced, x.dtype())), Cast(imputed, x.dtype()), x);
}

}  // namespace

void AddTabularOps(OpRegistry& registry) {
  registry.Add({
      .name = "scale_features",
      .doc = "(x - offset) * scale.",
      .inputs = {"x", Optional("offset"), Optional("scale")},
      .expand = ScaleFeatures,
      .samples = {"[2,2]{1,2,3,4} [2]{1,2} [1]{3} -> [2,2]{0,0,6,6}"},
  });
  registry.Add({
      .name = "normalize_rows",
      .doc = "Each row over its MAX, L1 or L2 norm, or over its HIGHEST element. Where that is 0, "
             "the row stays.",
      .inputs = {"x"},
      .attrs = {{"norm", "MAX"}},
      .expand = NormalizeRows,
      .samples = {"[2,2]{1,-4,0,0} kink -> [2,2]{0.25,-1,0,0}",
                  R"([2]{2,-4} norm="HIGHEST" -> [2]{1,-2})",
                  R"([2]{3,4} norm="L2" -> [2]{0.6,0.8})",
                  R"([1,2]{1,3} norm="L1" -> [1,2]{0.25,0.75})"},
  });
  registry.Add({
      .name = "binarize",
      .doc = "1 where x > threshold, else 0.",
      .inputs = {"x"},
      .attrs = {{"threshold", 0.0}},
      .dtypes = kNumbers,
      .no_gradient = true,
      .expand =
          [](const Call& call) {
            return Cast(ToFloats(call[0]) > call.Float("threshold"), call[0].dtype());
          },
      .samples = {"[3]{1,2,3} threshold=2 -> [3]{0,0,1}"},
  });
  registry.Add(MovingData({
      .name = "select_features",
      .doc = "gather along the last axis, at indices that are flattened. A vector is one row.",
      .inputs = {"x", Index("indices")},
      .expand = SelectFeatures,
      .samples = {"[3]{1,0,1} int64[2,1]{1,2} -> [1,2]{0,1}", "[2,3] int64[2]{2,2}"},
  }));
  registry.Add({
      .name = "impute",
      .doc = "x, with the imputed value wherever it equals the replaced one, which may be NaN.",
      .inputs = {"x", Untyped("imputed"), Untyped("replaced")},
      .dtypes = kNumbers,
      .expand = Impute,
      .samples = {"[2,2]{1,nan,nan,4} [2]{7,8} []{nan} kink -> [2,2]{1,8,7,4}"},
  });
  registry.Add({
      .name = "transform_scores",
      .doc = "The last step of a classical model: NONE, LOGISTIC, SOFTMAX, SOFTMAX_ZERO, which "
             "leaves a score of 0 out, or PROBIT, the normal quantile to about three digits.",
      .inputs = {"scores"},
      .attrs = {{"post_transform", "NONE"}},
      .expand = [](const Call& call) { return PostTransform(call, call[0]); },
      .samples = {R"([1,3]{2,0,2} post_transform="SOFTMAX_ZERO" kink -> [1,3]{0.5,0,0.5})",
                  R"([2]{0.25,0.875} post_transform="PROBIT" -> [2]{-0.67457425,1.15053548})"},
  });
  registry.Add({
      .name = "linear_regressor",
      .doc = "x times the transpose of the coefficients [targets, features], which may be flat, "
             "plus the intercepts; then as transform_scores.",
      .inputs = {"x", Weight("coefficients"), Optional(Weight("intercepts"))},
      .attrs = {{"targets", 1}, {"post_transform", "NONE"}},
      .expand = LinearRegressor,
      .samples = {"[1,2]{1,2} [4]{1,1,0,3} [2]{10,20} targets=2 -> [1,2]{13,26}"},
      .rejects = {{"[1,3] [4]", "do not fit"}},
  });
  registry.Add({
      .name = "linear_classifier",
      .doc = "The label of the best score, and the scores, which are as for linear_regressor. One "
             "score s for two labels stands for -s and s.",
      .inputs = {"x", Weight("coefficients"), Optional(Weight("intercepts"))},
      .outputs = {"label", "scores"},
      .attrs = {RequiredAttr("labels", AttrType::kInts), {"post_transform", "NONE"}},
      .expand = LinearClassifier,
      .samples = {"[2,1]{1,-2} [1]{3} labels=[5,7] -> int64[2]{7,5} [2,2]{-3,3,6,-6}",
                  R"([4,2] [6] [3] labels=[0,1,2] post_transform="SOFTMAX")"},
  });
}

}  // namespace flatgrad::ops
