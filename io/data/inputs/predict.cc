#include "io/data/inputs/predict.h"

#include <cmath>

#include "runtime/train/data/inference.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

bool NeedsLabels(const Graph& graph, ValueId value, const Preparation& preparation) {
  const ValueId labels = graph.Find(preparation.labels);
  return labels != kNoValue && graph.Ancestors({value})[labels];
}

// Whether `prediction`, the value that `preparation` names, has an answer in each row.
bool HoldsAnswers(const Preparation& preparation, const Tensor& prediction) {
  const absl::Span<const Feature> targets = preparation.targets();
  if (targets.empty() || prediction.rank() == 0) return false;
  const size_t classes = targets[0].words.size();
  const size_t width = ElementCount(IntSpan(prediction.shape()).subspan(1));
  if (classes == 0) return width == targets.size();
  return classes > 1 && (width == classes || (width == 1 && classes == 2));
}

// All that its answers need, in float64: each sample's numbers, or else its class and the
// probability of that. Scores with a NaN have the class -1.
Tensor Summarised(const Preparation& preparation, const Tensor& prediction) {
  Tensor wide = prediction.Cast(kFloat64);
  if (preparation.targets()[0].words.empty()) return wide;
  const bool are_probabilities = preparation.gives_probabilities;
  Tensor summary = Tensor::Uninitialized({kFloat64, {wide.shape()[0], 2}});
  for (int64_t sample = 0; sample < wide.shape()[0]; ++sample) {
    const int64_t width = wide.size() / wide.shape()[0];
    const absl::Span<const double> scores(wide.data<double>() + sample * width, width);
    const int64_t label = width > 1 ? std::ranges::max_element(scores) - scores.begin()
                          : ProbabilityOf(1, scores, are_probabilities) > 0.5 ? 1
                                                                              : 0;
    const bool has_nan =
        std::ranges::any_of(scores, [](double score) { return std::isnan(score); });
    summary.Set(2 * sample, has_nan ? -1 : static_cast<double>(label));
    summary.Set(2 * sample + 1, ProbabilityOf(label, scores, are_probabilities));
  }
  return summary;
}

std::vector<Answer> AnswersOf(absl::Span<const Feature> targets, const Tensor& summary) {
  const std::vector<std::string>& classes = targets[0].words;
  std::vector<Answer> answers(summary.shape()[0]);
  const double* next = summary.data<double>();
  for (size_t sample = 0; sample < answers.size(); ++sample) {
    if (!classes.empty()) {
      Require(next[0] >= 0, "the model's scores for sample ", sample + 1,
              " are NaN, so it has no class.");
      answers[sample] = {.label = classes[static_cast<size_t>(next[0])], .probability = next[1]};
      next += 2;
      continue;
    }
    for (const Feature& target : targets) {
      answers[sample].numbers.push_back(*next++ * target.deviation + target.mean);
    }
  }
  return answers;
}

// `gaps` counts the rows just above a sample, by the sample's number.
std::vector<Answer> WithGaps(std::vector<Answer> answers, const std::map<int64_t, int64_t>& gaps) {
  if (gaps.empty()) return answers;
  std::vector<Answer> rows;
  for (int64_t sample = 0; sample < std::ssize(answers); ++sample) {
    if (const auto above = gaps.find(sample); above != gaps.end()) {
      rows.insert(rows.end(), above->second,
                  {.probability = NAN,
                   .numbers = std::vector<double>(answers[sample].numbers.size(), NAN),
                   .is_gap = true,
                   .ids = std::vector<std::string>(answers[sample].ids.size())});
    }
    rows.push_back(std::move(answers[sample]));
  }
  return rows;
}

void AddIds(RowIds ids, Predictions& predictions) {
  const size_t width = ids.columns.size();
  if (ids.cells.size() != width * predictions.answers.size()) return;
  predictions.id_columns = std::move(ids.headings);
  auto next = std::make_move_iterator(ids.cells.begin());
  for (Answer& answer : predictions.answers) {
    answer.ids.assign(next, next + std::ssize(predictions.id_columns));
    next += std::ssize(predictions.id_columns);
  }
}

}  // namespace

Preparation PreparationForAnswers(const Graph& graph) {
  Preparation preparation = graph.signature().preparation;
  if (!preparation.prediction.empty()) return preparation;
  for (const ValueId output : Distinct(graph.outputs)) {
    const OutputMeaning meaning = MeaningOf(graph, output);
    const OutputKind kind = meaning.kind ? meaning.kind->value : OutputKind::kValue;
    if (!meaning.classes || (kind != OutputKind::kLogits && kind != OutputKind::kProbabilities)) {
      continue;
    }
    if (!preparation.prediction.empty()) return graph.signature().preparation;
    preparation.columns[preparation.labels].features = {
        {.column = "class", .words = meaning.classes->value}};
    preparation.prediction = graph.NameOf(output);
    preparation.gives_probabilities = kind == OutputKind::kProbabilities;
  }
  return preparation;
}

double ProbabilityOf(int64_t label, absl::Span<const double> scores, bool are_probabilities) {
  if (scores.size() == 1) {
    const double yes =
        are_probabilities ? std::clamp(scores[0], 0.0, 1.0) : 1 / (1 + std::exp(-scores[0]));
    return label == 1 ? yes : 1 - yes;
  }
  if (are_probabilities) return scores[label];
  double sum = 0;
  for (const double score : scores)
    sum += score == scores[label] ? 1 : std::exp(score - scores[label]);
  return 1 / sum;
}

Predictions Predict(const Graph& graph, const Sources& sources,
                    absl::Span<const std::string> outputs, Keeping keeping,
                    const DataContext& context) {
  const Preparation preparation = PreparationForAnswers(graph);
  const ValueId prediction = outputs.empty() ? graph.Find(preparation.prediction) : kNoValue;
  std::vector<ValueId> values =
      prediction == kNoValue ? ChooseOutputs(graph, outputs) : Distinct(graph.outputs);
  if (prediction != kNoValue) {
    // A classifier's own label may be text, which no tensor holds. The answers have it anyway.
    std::erase_if(values, [&](ValueId value) {
      return NeedsLabels(graph, value, preparation) ||
             !Guarded([&] { context.evaluator.Check(graph, {value}); }).ok();
    });
    if (values.empty()) values = {prediction};
  }
  Predictions predictions{.names = NamesOf(graph, values)};
  if (prediction != kNoValue) values.push_back(prediction);
  context.evaluator.Check(graph, values);
  const Need need{.use = Use::kRunning, .values = values, .keeps_ids = prediction != kNoValue};
  Opened opened = OpenInputs(graph, sources, need, context);
  if (!sources.tables.empty()) RequireKnownWords(graph, sources, opened);
  for (const auto& [name, array] : opened.arrays) opened.samples[name] = SamplesOf(array);
  bool has_answers = false;
  const auto keeps_values = [&] { return !has_answers || keeping == Keeping::kValuesToo; };
  const auto digest = [&](std::vector<Tensor>& batch) {
    if (prediction == kNoValue) return;
    const Tensor predicted = std::move(batch.back());
    has_answers = HoldsAnswers(preparation, predicted);
    batch.resize(keeps_values() ? batch.size() - 1 : 0);
    if (has_answers) batch.push_back(Summarised(preparation, predicted));
  };
  const std::vector<Tensor> results =
      RunAll(graph, values,
             Dataset::Of(graph, values, opened.samples, &context.warnings, context.evaluator),
             context.evaluator, digest);
  for (size_t index = 0; index < predictions.names.size() && keeps_values(); ++index) {
    predictions.values[predictions.names[index]] = results[index];
  }
  if (prediction == kNoValue) return predictions;
  if (has_answers) {
    predictions.answers = AnswersOf(preparation.targets(), results.back());
    predictions.classes = preparation.targets()[0].words;
  }
  for (const Feature& target : preparation.targets()) predictions.targets.push_back(target.column);
  if (opened.pictures.size() == predictions.answers.size()) {
    for (size_t sample = 0; sample < opened.pictures.size(); ++sample) {
      predictions.answers[sample].file = opened.pictures[sample];
    }
  }
  AddIds(std::move(opened.ids), predictions);
  predictions.answers = WithGaps(std::move(predictions.answers), opened.empty_rows);
  return predictions;
}

}  // namespace flatgrad::runtime
