#include "runtime/transform/heads/score_kind.h"

#include <cmath>

#include "graph/signature.h"
#include "runtime/transform/heads/loss_options.h"
#include "runtime/transform/recognise/recognise.h"

namespace flatgrad::runtime {
namespace {

// Of a sum of probabilities, which 16-bit floats round by this much.
constexpr double kSumTolerance = 4e-3;

bool IsDistributionAlong(const Tensor& values, int axis) {
  const int64_t classes = values.shape()[axis];
  const int64_t inner = ElementCount(IntSpan(values.shape()).subspan(axis + 1));
  std::vector<double> sums(values.size() / classes);
  for (int64_t i = 0; i < values.size(); ++i) {
    if (values.DoubleAt(i) < 0) return false;
    sums[i / (classes * inner) * inner + i % inner] += values.DoubleAt(i);
  }
  return classes > 1 &&
         std::ranges::all_of(sums, [](double sum) { return std::abs(sum - 1) < kSumTolerance; });
}

// For an output whose nodes do not tell, such as a quotient or a mean of several softmaxes: an axis
// along which it sums to 1 on the example.
std::optional<int> ProbabilityAxis(Graph graph, ValueId output, const Example& example,
                                   const Evaluator& evaluator) {
  Recognise(graph, {output});
  const Tensor values = evaluator.Prepare(std::move(graph), {output})(example.arrays())[0];
  for (int axis = values.rank() - 1; axis > 0; --axis) {
    if (IsDistributionAlong(values, axis)) return axis;
  }
  return std::nullopt;
}

}  // namespace

void SettleKind(Graph& graph, ValueId output, const std::string& loss, const Example& example,
                const Evaluator& evaluator, Scores& scores, OutputMeaning& meaning) {
  std::optional<Stated<OutputKind>>& kind = meaning.kind;
  const bool has_activation = scores.activation != Scores::kNone;
  const bool lacks_axis = kind && kind->value == OutputKind::kProbabilities && !meaning.class_axis;
  if (!has_activation && loss != kNextToken && (!kind || lacks_axis)) {
    scores.class_axis = ProbabilityAxis(graph, output, example, evaluator);
  }
  if (kind && kind->value != OutputKind::kValue) return;
  const bool sums_to_one = !has_activation && scores.class_axis;
  if (has_activation) {
    kind = {scores.gives_logarithms ? OutputKind::kLogits : OutputKind::kProbabilities,
            {Authority::kFile, "its last activation"}};
  } else if (sums_to_one) {
    kind = {OutputKind::kProbabilities, {Authority::kGuess, "it sums to 1"}};
  } else {
    kind = {OutputKind::kLogits, {Authority::kUser, "it was given a " + loss}};
  }
  OutputMeaning& stored = graph.EditSignature().ports.outputs[graph.NameOf(output)];
  stored.kind = kind;
  if (sums_to_one) stored.class_axis = {*scores.class_axis, kind->basis};
}

}  // namespace flatgrad::runtime
