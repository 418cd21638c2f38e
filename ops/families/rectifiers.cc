// ReLU and its relatives that cut at a threshold.
#include <cmath>

#include "ops/language/registry.h"

namespace flatgrad::ops {
namespace {

Expr ConcatenatedRelu(Expr x) {
  Require(x.rank() > 0, "x is a scalar, but needs a last axis to double. Reshape it to [1].");
  return Concat({Relu(x), Relu(-x)}, -1);
}

Exprs ConcatenatedReluBp(const Backward& b) {
  const Expr x = b[0];
  const Exprs halves = Split(b.upstream(), -1, {x.dim(-1), x.dim(-1)});
  return {PassIfGreater(x, 0, halves[0]) - PassIfGreater(-x, 0, halves[1])};
}

Expr ThresholdedRelu(const Call& call) {
  const Expr x = call[0];
  const double threshold = call.Float("threshold");
  if (IsFloat(x.dtype())) return PassIfGreater(x, threshold, x);
  // An integer is over the threshold if it is over its floor, which the dtype may not hold.
  const double lowest = Tensor::Scalar(x.dtype(), -HUGE_VAL).DoubleAt(0);
  if (std::isnan(threshold)) return ZerosLike(x);
  return threshold < lowest ? x : PassIfGreater(x, std::floor(threshold), x);
}

}  // namespace

void AddRectifiersOps(OpRegistry& registry) {
  registry.Add({
      .name = "relu",
      .doc = "max(x, 0); NaN stays NaN. The gradient passes where x > 0.",
      .kind = OpKind::kActivation,
      .flat = Flat::kAtZero,
      .inputs = {"x"},
      .dtypes = kNumbers,
      .expand = [](Expr x) { return Maximum(x, 0); },
      // Reading the output lets a plan overwrite x.
      .bp = [](const Backward& b) { return Exprs{PassIfGreater(b.output(), 0, b.upstream())}; },
      .samples = {"[5,13]", "[4]{-1,0,2,nan} kink -> [4]{0,0,2,nan}",
                  "[3]{-1,0,2} kink -> [3]{0,0,2} <- [3]{0,0,1}"},
  });
  registry.Add({
      .name = "crelu",
      .doc = "relu of x joined with relu of -x on the last axis, which doubles. Its gradient at 0 "
             "is 0.",
      .inputs = {"x"},
      .expand = ConcatenatedRelu,
      .bp = ConcatenatedReluBp,
      .samples = {"[2,3,5]", "[67]", "[2,0]", "[0,3]",
                  "[3]{-1,0,2} kink -> [6]{0,0,2,1,0,0} <- [3]{-1,0,1}",
                  "[2]{nan,-inf} kink -> [4]{nan,0,nan,inf}"},
      .rejects = {{"[]", "scalar"}, {"int32[2]", "int32"}},
  });
  registry.Add({
      .name = "thresholdedrelu",
      .doc = "x where x > threshold, else 0; NaN gives 0. The gradient passes where x > threshold.",
      .kind = OpKind::kActivation,
      .flat = Flat::kAtZero,
      .inputs = {"x"},
      .attrs = {{"threshold", 0.0}},
      .dtypes = kNumbers,
      .expand = ThresholdedRelu,
      .samples = {"[5,13] threshold=0.25", "[]", "[0]",
                  "[3]{0,1,2} threshold=1 kink -> [3]{0,0,2} <- [3]{0,0,1}",
                  "[3]{-2,-1,1} threshold=-1.5 -> [3]{0,-1,1}",
                  "[2]{1,3} threshold=-1000 -> [2]{1,3}", "[2]{nan,inf} kink -> [2]{0,inf}"},
      .rejects = {{"[2] treshold=1", "Did you mean \"threshold\""}},
  });
}

}  // namespace flatgrad::ops
