#include "io/data/inputs/predict.h"

#include <cmath>

#include "io/data/tables/cell.h"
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

Answer ClassOf(absl::Span<const double> scores, absl::Span<const std::string> classes,
               bool are_probabilities) {
  const int64_t label = scores.size() > 1 ? std::ranges::max_element(scores) - scores.begin()
                        : ProbabilityOf(1, scores, are_probabilities) > 0.5 ? 1
                                                                            : 0;
  return {.label = classes[label], .probability = ProbabilityOf(label, scores, are_probabilities)};
}

// The answers that `prediction`, the value that `preparation` names, stands for.
std::vector<Answer> AnswersOf(const Preparation& preparation, const Tensor& prediction) {
  const absl::Span<const Feature> targets = preparation.targets();
  if (targets.empty() || prediction.rank() == 0) return {};
  const std::vector<std::string>& classes = targets[0].words;
  const size_t width = ElementCount(IntSpan(prediction.shape()).subspan(1));
  const bool fits = classes.empty()
                        ? width == targets.size()
                        : width == classes.size() || (width == 1 && classes.size() == 2);
  if (!fits || classes.size() == 1) return {};
  const std::vector<double> all = prediction.ToDoubles();
  std::vector<Answer> answers(prediction.shape()[0]);
  for (size_t sample = 0; sample < answers.size(); ++sample) {
    const auto row = absl::MakeConstSpan(all).subspan(sample * width, width);
    if (!classes.empty()) {
      Require(std::ranges::none_of(row, [](double score) { return std::isnan(score); }),
              "the model's scores for sample ", sample + 1, " are NaN, so it has no class.");
      answers[sample] = ClassOf(row, classes, preparation.gives_probabilities);
      continue;
    }
    for (size_t index = 0; index < width; ++index) {
      answers[sample].numbers.push_back(row[index] * targets[index].deviation +
                                        targets[index].mean);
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
                   .is_gap = true});
    }
    rows.push_back(std::move(answers[sample]));
  }
  return rows;
}

// With the classes that a model's file states, if it was never trained here.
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

// A word's number would otherwise depend on which other words this table happens to hold.
void RequireKnownWords(const Preparation& stored, const Preparation& used,
                       const std::string& path) {
  for (const auto& [name, input] : used.columns) {
    if (stored.columns.contains(name) || name == used.labels) continue;
    for (const Feature& feature : input.features) {
      if (feature.words.empty() || std::ranges::all_of(feature.words, [](auto& word) {
            return ParseTruth(word).has_value();
          }))
        continue;
      Refuse(path, ": column ", Quoted(feature.column), " holds words, such as ",
             Quoted(feature.words[0]),
             ", and the model does not say which number each stands for. Write the numbers, or "
             "leave the column out with --ignore.");
    }
  }
}

}  // namespace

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
                    absl::Span<const std::string> outputs, const DataContext& context) {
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
  Opened opened = OpenInputs(graph, sources, {Use::kRunning, values}, context);
  if (!sources.tables.empty())
    RequireKnownWords(graph.signature().preparation, opened.preparation, sources.tables[0].path);
  for (const auto& [name, array] : opened.arrays) opened.samples[name] = SamplesOf(array);
  const std::vector<Tensor> results =
      RunAll(graph, values, Dataset::Of(graph, values, opened.samples, &context.warnings),
             context.evaluator);
  for (size_t index = 0; index < predictions.names.size(); ++index) {
    predictions.values[predictions.names[index]] = results[index];
  }
  if (prediction == kNoValue) return predictions;
  predictions.answers = AnswersOf(preparation, results.back());
  for (const Feature& target : preparation.targets()) predictions.targets.push_back(target.column);
  if (opened.pictures.size() == predictions.answers.size()) {
    for (size_t sample = 0; sample < opened.pictures.size(); ++sample) {
      predictions.answers[sample].file = opened.pictures[sample];
    }
  }
  predictions.answers = WithGaps(std::move(predictions.answers), opened.empty_rows);
  return predictions;
}

}  // namespace flatgrad::runtime
