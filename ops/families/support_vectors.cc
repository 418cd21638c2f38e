// Support vector machines, as libsvm evaluates them and ONNX's ai.onnx.ml stores them.
#include "ops/language/registry.h"
#include "ops/support/feature_rows.h"
#include "ops/support/indexing.h"

namespace flatgrad::ops {
namespace {

// Sweeps of the coupling below, each a few ops for every class. It settles within about five.
constexpr int kMaxSweeps = 12;
constexpr int64_t kMaxCoupledClasses = 1024;

constexpr char kVectorsName[] = "numbers in the support vectors";

bool IsGiven(Expr table) { return table && table.size() > 0; }

Expr Products(Expr rows, Expr others) { return MatMul(rows, SwapAxes(others, 0, 1)); }

// [rows, vectors]. The parameters are gamma, an offset and a degree.
Expr KernelValues(const Call& call) {
  const Expr x = FeatureRows(call[0]);
  const Expr vectors = TableFor(x, call[3], kVectorsName);
  const std::vector<double> parameters = call.attr("kernel_params").AsFloats();
  Require(parameters.size() == 3, "kernel_params has ", parameters.size(), " numbers, and not 3");
  switch (call.Choice("kernel_type", {"LINEAR", "POLY", "SIGMOID", "RBF"})) {
    case 0:
      return Products(x, vectors);
    case 1:
      return Pow(Products(x, vectors) * parameters[0] + parameters[1], parameters[2]);
    case 2:
      return Tanh(Products(x, vectors) * parameters[0] + parameters[1]);
    default:
      return Exp(-parameters[0] * Sum(Square(ExpandDims(x, 1) - vectors), {2}));
  }
}

// One score for each row of the coefficients, which weigh the features if there are no vectors.
Expr WeightedSums(const Call& call) {
  const Expr values = IsGiven(call[3]) ? KernelValues(call) : FeatureRows(call[0]);
  return Products(values, TableFor(values, call[1], "coefficients")) +
         Slice(Reshape(call[2], {-1}), 0, 0, 1);
}

Exprs SvmRegressor(const Call& call) {
  const Expr y = WeightedSums(call);
  return {call.Bool("one_class") ? Where(y > 0, Scalar(y, 1), -1) : PostTransform(call, y)};
}

// The pairs (i, j) of classes with i < j, in order.
struct ClassPairs {
  explicit ClassPairs(int64_t count) : classes(count), of_cell(count * count) {
    for (int64_t i = 0; i < classes; ++i) {
      for (int64_t j = i + 1; j < classes; ++j) {
        of_cell[i * classes + j] = of_cell[j * classes + i] = std::ssize(first);
        first.push_back(i * (classes - 1) + j - 1);
        second.push_back(j * (classes - 1) + i);
      }
    }
  }

  // From each pair's share for its first class, [rows, i, j]: the share of i against j.
  Expr Matrix(Expr shares) const {
    const Expr cells = Reshape(Gather(shares, IntsConstant(shares, of_cell), 1),
                               {shares.dim(0), classes, classes});
    const Expr j = Arange(shares, classes);
    const Expr i = ExpandDims(j, 1);
    return Where(i < j, cells, Where(i > j, 1 - cells, 0));
  }

  int64_t classes;
  Ints of_cell;
  // Where the part of each of its classes lies in a matrix [class, other class].
  Ints first;
  Ints second;
};

// A vector has a coefficient against each other class. A positive result favours the first class.
Expr PairDecisions(const Call& call, const ClassPairs& pairs) {
  const Expr values = KernelValues(call);
  const Ints counts = call.IntList("vectors_per_class");
  Require(
      std::ssize(counts) == pairs.classes && call[1].size() == (pairs.classes - 1) * values.dim(1),
      "the ", call[1].size(), " coefficients and vectors_per_class ", ToString(counts),
      " do not fit ", values.dim(1), " support vectors of ", pairs.classes, " classes");
  const Exprs weights = Split(TableFor(values, call[1], "coefficients"), 1, counts);
  Exprs parts = Split(values, 1, counts);
  for (size_t own = 0; own < parts.size(); ++own) parts[own] = Products(parts[own], weights[own]);
  const Expr joined = Concat(parts, 1);
  return Gather(joined, IntsConstant(joined, pairs.first), 1) +
         Gather(joined, IntsConstant(joined, pairs.second), 1) + call[2];
}

// The probabilities p that best fit the pairs' own, r: they minimise p'Qp and add up to 1. This is
// the second method of Wu, Lin and Weng, and each row stops where libsvm stops it.
Expr CoupleProbabilities(Expr r) {
  const int64_t classes = r.dim(1);
  Require(classes <= kMaxCoupledClasses, "there are ", classes,
          " classes, but the limit for probabilities is ", kMaxCoupledClasses);
  const Expr own = Arange(r, classes);
  const Expr diagonal = Sum(Square(r), {1});
  const Expr q =
      Where(Equal(ExpandDims(own, 1), own), ExpandDims(diagonal, 1), -r * SwapAxes(r, 1, 2));
  Expr p = Full(r, diagonal.type(), 1 / static_cast<double>(classes));
  Expr qp = Mean(q, {2});
  const auto excess = [&] { return qp - Sum(p * qp, {1}, /*keep_dims=*/true); };
  for (int sweep = 0; sweep < kMaxSweeps; ++sweep) {
    const Expr settled =
        Max(Abs(excess()), {1}, /*keep_dims=*/true) < 0.005 / static_cast<double>(classes);
    for (int64_t i = 0; i < classes; ++i) {
      const Expr step = Where(settled, 0, -Slice(excess(), 1, i, 1) / Slice(diagonal, 1, i, 1));
      p = (p + Where(Equal(own, static_cast<double>(i)), step, 0)) / (1 + step);
      qp = (qp + step * Squeeze(Slice(q, 1, i, 1), 1)) / (1 + step);
    }
  }
  return p;
}

Exprs SvmClassifier(const Call& call) {
  const Ints labels = call.IntList("labels");
  const int64_t classes = std::ssize(labels);
  Require(classes > 1, "there must be two or more labels");
  if (!IsGiven(call[3])) {
    const Expr scores = WeightedSums(call);
    return {BestLabels(scores, labels), PostTransform(call, scores)};
  }
  Require(call[2].size() == classes * (classes - 1) / 2, "rho has ", call[2].size(),
          " numbers, but needs one for each pair of the ", classes, " classes");
  const ClassPairs pairs(classes);
  const Expr decisions = PairDecisions(call, pairs);
  const Expr votes = Sum(pairs.Matrix(Cast(decisions > 0, decisions.dtype())), {2});
  Expr scores = classes == 2 ? Concat({-decisions, decisions}, 1) : decisions;
  if (IsGiven(call[4]) && IsGiven(call[5])) {
    constexpr double kLeast = 1e-7;
    const Expr shares = Sigmoid(-(decisions * call[4] + call[5]));
    scores = CoupleProbabilities(pairs.Matrix(Minimum(Maximum(shares, kLeast), 1 - kLeast)));
  }
  return {BestLabels(votes, labels), PostTransform(call, scores)};
}

// Each row meets every support vector, so a long table goes through in blocks of rows.
Exprs InBlocksOfRows(const Call& call, absl::FunctionRef<Exprs(const Call&)> model) {
  constexpr int64_t kPairs = int64_t{1} << 22;  // In a block: 16 MiB in float32.
  constexpr int64_t kMostBlocks = 256;          // Each is planned on its own.
  const Expr x = FeatureRows(call[0]);
  const int64_t vectors = IsGiven(call[3]) ? TableFor(x, call[3], kVectorsName).dim(0) : 0;
  const int64_t rows = std::max(kPairs / (vectors + 1) + 1, x.dim(0) / kMostBlocks);
  if (vectors == 0 || x.dim(0) <= 2 * rows) return model(call);
  Ints sizes(x.dim(0) / rows, rows);
  sizes.back() += x.dim(0) % rows;
  Exprs operands(call.inputs().begin(), call.inputs().end());
  std::vector<Exprs> pieces(call.op().outputs.size());
  for (const Expr block : Split(x, 0, sizes)) {
    operands[0] = block;
    const Exprs results =
        model(Call(call.tracer(), call.op(), operands, call.attrs(), call.output_count()));
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i].push_back(results[i]);
  }
  Exprs joined;
  for (const Exprs& each : pieces) joined.push_back(Concat(each, 0));
  return joined;
}

std::vector<AttrSpec> WithKernelAttrs(std::vector<AttrSpec> attrs) {
  attrs.insert(attrs.end(), {{"kernel_type", "LINEAR"},
                             {"kernel_params", std::vector<double>{0, 0, 0}},
                             {"post_transform", "NONE"}});
  return attrs;
}

}  // namespace

void AddSupportVectorsOps(OpRegistry& registry) {
  registry.Add({
      .name = "svm_regressor",
      .doc = "rho plus the weighted sum of a LINEAR, POLY, RBF or SIGMOID kernel of each row and "
             "each support vector, or of the features if there are no vectors. kernel_params are "
             "gamma, the offset and the degree. With one_class it gives 1 if that is positive, "
             "else -1.",
      .inputs = {"x", Setting("coefficients"), Setting("rho"),
                 Optional(Setting("support_vectors"))},
      .attrs = WithKernelAttrs({{"one_class", false}}),
      .expand = [](const Call& call) { return InBlocksOfRows(call, SvmRegressor); },
      .samples = {"[1,2]{1,2} [2]{3,4} [1]{5} -> [1,1]{16}",
                  R"([1,2]{1,2} [2]{1,-1} [1]{5} [4]{1,0,0,1} kernel_type="POLY" )"
                  "kernel_params=[1,1,2] -> [1,1]{0}",
                  R"([3,2] [4] [1] [8] kernel_type="RBF" kernel_params=[0.5,0,0])"},
  });
  registry.Add({
      .name = "svm_classifier",
      .doc = "The label that wins most of the decisions between pairs of classes, each of which is "
             "as in svm_regressor. The scores are those decisions, or -s and s for two classes. "
             "With prob_a and prob_b they are libsvm's probabilities of the classes.",
      .inputs = {"x", Setting("coefficients"), Setting("rho"), Optional(Setting("support_vectors")),
                 Optional(Setting("prob_a")), Optional(Setting("prob_b"))},
      .outputs = {"label", "scores"},
      .attrs =
          WithKernelAttrs({RequiredAttr("labels", AttrType::kInts), {"vectors_per_class", Ints{}}}),
      .expand = [](const Call& call) { return InBlocksOfRows(call, SvmClassifier); },
      .samples = {"[2,1]{1,-2} [2]{1,-1} [1]{0} [2]{2,-1} labels=[5,7] vectors_per_class=[1,1] "
                  "-> int64[2]{5,7} [2,2]{-3,3,6,-6}"},
      .rejects = {{"[1,1] [2] [2] [2] labels=[0,1] vectors_per_class=[1,1]", "each pair"}},
  });
}

}  // namespace flatgrad::ops
