// A model that was trained elsewhere on a table's numbers as they are would be ruined by scaling
// them, and its file may not say so. Its own predictions do.
#include <cmath>

#include "graph/metadata.h"
#include "io/data/inputs/predict.h"
#include "io/data/tables/moments.h"
#include "runtime/train/data/inference.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kTrialRows = 256;
// Of the loss of the best constant answer, which a model with new weights does not come below.
constexpr double kTrainedLoss = 0.7;

// The same columns as they are written.
Tensor Unscaled(const Tensor& samples, const ColumnInput& input) {
  std::vector<double> numbers = samples.ToDoubles();
  for (size_t at = 0; at < numbers.size();) {
    for (const Feature& feature : input.features) {
      numbers[at] = numbers[at] * feature.deviation + feature.mean;
      at += feature.width();
    }
  }
  return Tensor::FromDoubles(samples.type(), numbers);
}

void DropScaling(ColumnInput& input) {
  for (Feature& feature : input.features)
    std::tie(feature.mean, feature.deviation) = std::pair(0, 1);
  input.basis = {Authority::kFile, "its weights fit the numbers as they are"};
}

// This and the next give a loss as a part of that of the best constant answer.
double SquaredError(const Tensor& prediction, const Tensor& labels) {
  const int64_t width = labels.size() / labels.shape()[0];
  std::vector<Moments> columns(width);
  double error = 0;
  for (int64_t at = 0; at < labels.size(); ++at) {
    error += std::pow(prediction.DoubleAt(at) - labels.DoubleAt(at), 2);
    columns[at % width].Add(labels.DoubleAt(at));
  }
  double spread = 0;
  for (const Moments& column : columns) spread += column.variance() * column.count();
  return error / spread;
}

double CrossEntropy(const Tensor& prediction, const Tensor& labels, bool are_probabilities) {
  const int64_t rows = labels.shape()[0];
  const int64_t width = prediction.size() / rows;
  const std::vector<double> scores = prediction.ToDoubles();
  const std::vector<double> truths = labels.ToDoubles();
  std::map<int64_t, double> counts;
  double loss = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const double* hot = &truths[row * (labels.size() / rows)];
    const auto label = labels.size() == rows ? static_cast<int64_t>(*hot)
                                             : std::max_element(hot, hot + width) - hot;
    // A rare sure mistake must not hide that all other answers are right.
    constexpr double kLeast = 1e-3;
    const auto row_scores = absl::MakeConstSpan(scores).subspan(row * width, width);
    loss -= std::log(std::max(ProbabilityOf(label, row_scores, are_probabilities), kLeast));
    counts[label] += 1;
  }
  double entropy = 0;
  for (const auto& [label, count] : counts)
    entropy -= count * std::log(count / static_cast<double>(rows));
  return loss / entropy;
}

// Whether there is a choice to make, and a prediction to make it by.
bool IsUndecided(const Opened& opened, const Graph& graph) {
  const Preparation& preparation = opened.preparation;
  const absl::Span<const Feature> targets = preparation.targets();
  if (!graph.metadata.contains(metadata::kImportedFrom) || !graph.signature().preparation.empty() ||
      preparation.picture || targets.empty() || opened.task.prediction == kNoValue) {
    return false;
  }
  const int64_t width = opened.task.prediction_width;
  const int64_t classes = std::ssize(targets[0].words);
  const bool fits =
      classes == 0 ? width == std::ssize(targets) : classes == std::max<int64_t>(width, 2);
  return fits && width > 0 && std::ranges::any_of(preparation.columns, [](const auto& entry) {
           return std::ranges::any_of(entry.second.features, &Feature::is_scaled);
         });
}

}  // namespace

bool KeepOwnUnits(const Opened& opened, Graph& graph, const Evaluator& evaluator) {
  if (!IsUndecided(opened, graph)) return false;
  Preparation preparation = opened.preparation;
  const int64_t rows = opened.samples.at(preparation.labels)->type().shape[0];
  std::vector<int64_t> tried(std::min(rows, kTrialRows));
  for (int64_t at = 0; at < std::ssize(tried); ++at) tried[at] = at * rows / std::ssize(tried);
  NamedTensors both[2];  // Scaled, and not.
  for (const auto& [name, samples] : opened.samples) {
    if (samples->type().shape.empty() || samples->type().shape[0] != rows) return false;
    const Tensor& scaled = both[0][name] = samples->Take(tried);
    const auto input = preparation.columns.find(name);
    both[1][name] = input == preparation.columns.end() ? scaled : Unscaled(scaled, input->second);
  }
  double least = kTrainedLoss;
  std::pair<int, int> best;  // For the features, and for the labels.
  for (const int features : {0, 1}) {
    const ValueId value = opened.task.prediction;
    // Whatever keeps the model from running is for training to report.
    const auto prediction = Guarded([&] {
      return RunAll(graph, {value}, Dataset(graph, {value}, both[features], nullptr, evaluator),
                    evaluator)[0];
    });
    if (!prediction.ok() ||
        prediction->size() != std::ssize(tried) * opened.task.prediction_width) {
      return false;
    }
    for (const int labels : {0, 1}) {
      const Tensor& truth = both[labels].at(preparation.labels);
      const double loss = preparation.targets()[0].words.empty()
                              ? SquaredError(*prediction, truth)
                              : CrossEntropy(*prediction, truth, opened.task.ends_in_probabilities);
      if (loss < least) std::tie(least, best) = std::pair(loss, std::pair(features, labels));
    }
  }
  if (best == std::pair(0, 0)) return false;
  for (auto& [name, input] : preparation.columns) {
    if ((name == preparation.labels ? best.second : best.first) == 1) DropScaling(input);
  }
  graph.EditSignature().preparation = std::move(preparation);
  return true;
}

}  // namespace flatgrad::runtime
