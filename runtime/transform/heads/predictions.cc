#include "runtime/transform/heads/predictions.h"

namespace flatgrad::runtime {
namespace {

int64_t ArgMax(const std::vector<double>& values, int64_t first, int64_t count, int64_t stride) {
  int64_t best = 0;
  for (int64_t index = 1; index < count; ++index) {
    if (values[first + index * stride] > values[first + best * stride]) best = index;
  }
  return best;
}

}  // namespace

void ForEachPrediction(const Classifier& classifier, const Tensor& scores, const Tensor& labels,
                       const Tensor& weights,
                       absl::FunctionRef<void(int64_t, int64_t, int64_t)> take) {
  if (scores.size() == 0) return;
  const std::vector<double> given = scores.ToDoubles();
  const std::vector<double> wanted = labels.ToDoubles();
  if (classifier.threshold) {
    for (int64_t i = 0; labels.size() == scores.size() && i < scores.size(); ++i) {
      if (Counts(weights, i))
        take(i, wanted[i] > 0.5 ? 1 : 0, given[i] > *classifier.threshold ? 1 : 0);
    }
    return;
  }
  const bool same_shape = labels.shape() == scores.shape();
  const int axis = scores.rank() > 1 ? 1 : 0;
  const int64_t classes = scores.shape()[axis];
  const int64_t inner = ElementCount(IntSpan(scores.shape()).subspan(axis + 1));
  const int64_t predictions = scores.size() / classes;
  if (!same_shape && (IsFloat(labels.dtype()) || labels.size() != predictions)) return;
  for (int64_t i = 0; i < predictions; ++i) {
    const int64_t first = i / inner * classes * inner + i % inner;
    const int64_t label = same_shape ? ArgMax(wanted, first, classes, inner) : labels.IntAt(i);
    if (label != classifier.ignored && Counts(weights, i))
      take(first, label, ArgMax(given, first, classes, inner));
  }
}

}  // namespace flatgrad::runtime
