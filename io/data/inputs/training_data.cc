#include "io/data/inputs/training_data.h"

#include <set>

#include "absl/strings/str_join.h"
#include "base/wording.h"
#include "graph/trimming.h"
#include "io/data/inputs/text_inputs.h"
#include "io/data/task/classes.h"
#include "io/data/text/model_tokenizer.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/example.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/heads/text_classifier.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/choose_values.h"

namespace flatgrad::runtime {
namespace {

Dataset DatasetOf(const Graph& graph, absl::Span<const ValueId> losses, const Opened& opened,
                  const DataContext& context) {
  std::set<std::string> paths;
  for (const auto& [name, path] : opened.paths) paths.insert(path);
  const auto make = [&] {
    return Dataset::Of(graph, losses, opened.samples, &context.warnings, context.evaluator);
  };
  return paths.empty() ? make() : About(absl::StrJoin(paths, ", "), make);
}

Need NeedOf(const Graph& graph, const Sources& sources, const LossRequest& loss,
            const DataContext& context) {
  const bool has_loss = !loss.losses.empty() || !graph.losses.empty();
  const std::optional<TextOutput> text =
      (!has_loss || !loss.attach.empty()) && AreTexts(graph, sources, context.options)
          ? FindTextOutput(graph, loss.output, context.evaluator)
          : std::nullopt;
  const std::string attach =
      loss.attach.empty() && !has_loss ? UsualLoss(graph, loss.labels) : loss.attach;
  if (attach.empty() && !text) {
    if (sources.only_arrays() || has_loss) {
      return {Use::kTraining, ChooseLosses(graph, loss.losses)};
    }
    // Beside its scores, a classifier may also give out a label.
    const auto is_loss = [&](ValueId output) { return IsLoss(graph, output, context); };
    if (loss.output.empty() &&
        (graph.outputs.empty() || std::ranges::any_of(graph.outputs, is_loss))) {
      return {Use::kTraining, ChooseLosses(graph, {})};
    }
  }
  std::vector<ValueId> values = {text ? text->value
                                      : ChooseOneOutput(graph, loss.output, context.evaluator)};
  if (!loss.options.sample_weights.empty())
    values.push_back(graph.Find(loss.options.sample_weights));
  return {Use::kTraining, values, loss.labels, attach, /*keeps_ids=*/false, text && !text->is_head};
}

// Enough of each array for an Example: all of it if the model has samples on another axis.
NamedTensors FirstSamples(const Graph& graph, const NamedSamples& arrays) {
  const bool are_first = std::ranges::all_of(arrays, [&](const auto& named) {
    return graph.signature().ports.BatchAxisOf(named.first) == 0;
  });
  NamedTensors first;
  for (const auto& [name, samples] : arrays) {
    first[name] = are_first ? samples->All(Example::kSamples) : samples->All();
  }
  return first;
}

// The user states them in the file's terms, but the loss sees classes' places and scaled numbers.
LossOptions ForTargets(LossOptions options, absl::Span<const Feature> targets) {
  if (targets.empty()) return options;
  Require(!options.ignore_index, "--ignore-index is for labels that come as an array. Leave those ",
          "samples out of the table or the folder.");
  if (!options.delta) return options;
  Require(std::ranges::all_of(
              targets, [&](const Feature& x) { return x.deviation == targets[0].deviation; }),
          "the targets are each scaled in their own way, so one --delta has no meaning. Leave it ",
          "out, or give --scaling none.");
  *options.delta /= std::abs(targets[0].deviation);
  return options;
}

// Returns the loss, and adds to `summary` what the user did not ask for.
ValueId Attach(Graph& graph, const Need& need, const LossRequest& loss, const Opened& opened,
               const Evaluator& evaluator, std::string& summary) {
  const absl::Span<const Feature> targets = opened.preparation.targets();
  const int64_t classes = targets.empty() ? 0 : std::ssize(targets[0].words);
  const int64_t scores = opened.task.prediction_width;
  std::string kind = need.attach;
  if (kind.empty()) {
    Require(!targets.empty(), "the model stores no loss. Add one with --attach.");
    kind = classes == 0                  ? kSquaredError
           : classes == 2 && scores == 1 ? kBinaryCrossEntropy
                                         : kCrossEntropy;
    absl::StrAppend(&summary, "loss: ", kind, " on ", Quoted(graph.NameOf(need.values[0])), "\n");
  }
  Require(kind != kBinaryCrossEntropy || classes <= 2, kind,
          " is for two classes, but the data has ", classes, ".");
  if (kind == kCrossEntropy && classes > 0 && scores > 0 && scores != classes) {
    Require(need.use == Use::kTraining, "the model tells ", scores,
            " classes apart, but the data has ", QuotedList(targets[0].words), ".");
    About(absl::StrCat("the model tells ", scores, " classes apart, but the data has ", classes),
          [&] { ReplaceHead(graph, need.values[0], classes, loss.seed, evaluator); });
    absl::StrAppend(&summary, "new last layer: ", classes, " classes in place of ", scores, "\n");
  }
  return AttachLoss(
      graph, {kind, need.values[0], loss.labels, /*adds=*/false, ForTargets(loss.options, targets)},
      FirstSamples(graph, opened.samples), evaluator);
}

std::string Summary(const Preparation& preparation) {
  std::string text;
  for (const SignatureLine& line : Lines(preparation)) {
    if (preparation.text && line.subject != preparation.text->tokens &&
        !preparation.columns.contains(line.subject))
      continue;
    absl::StrAppend(&text, line.subject, ": ", line.statement, " (", Describe(line.basis), ")\n");
  }
  std::set<std::string> used(preparation.ids.begin(), preparation.ids.end());
  if (preparation.text)
    used.insert(preparation.text->columns.begin(), preparation.text->columns.end());
  std::vector<std::string> dates;
  std::vector<std::string> categories;
  for (const auto& [name, input] : preparation.columns) {
    for (const Feature& feature : input.features) {
      used.insert(feature.column);
      if (feature.part == CellPart::kDays) dates.push_back(feature.column);
      if (!feature.words.empty() && name != preparation.labels)
        categories.push_back(feature.column);
    }
  }
  std::vector<std::string> left_out = preparation.header;
  std::erase_if(left_out, [&](const std::string& column) { return used.contains(column); });
  const auto list = [&](const char* heading, absl::Span<const std::string> columns) {
    if (!columns.empty()) absl::StrAppend(&text, heading, ": ", QuotedList(columns), "\n");
  };
  list("categories", categories);
  list("dates", dates);
  list("ids", preparation.ids);
  list("left out", left_out);
  return text;
}

// Of a model or a head that is made for them.
int64_t OutputsFor(absl::Span<const Feature> targets, const std::string& attach) {
  const int64_t classes = std::ssize(targets[0].words);
  return classes == 0 || attach == kBinaryCrossEntropy ? std::ssize(targets) : classes;
}

// Gives the graph any loss that it needs, and the preparation. `summary` ends that of the result.
TrainingData Settle(Graph& graph, const Sources& sources, const Need& need, const LossRequest& loss,
                    Opened opened, const DataContext& context, std::string summary = "") {
  if (need.new_labels.empty()) loss.options.RequireUnused();
  Preparation& preparation = opened.preparation;
  preparation.published.reset();
  summary.insert(0, Summary(preparation));
  const std::vector<ValueId> losses =
      need.new_labels.empty()
          ? need.values
          : std::vector{Attach(graph, need, loss, opened, context.evaluator, summary)};
  if (!need.new_labels.empty()) NumberClasses(graph, opened);
  if (!sources.only_arrays()) {
    const Task& task = opened.task;
    preparation.prediction = task.prediction == kNoValue ? "" : graph.NameOf(task.prediction);
    // Attaching a loss may have found out more.
    const auto kind =
        task.prediction == kNoValue ? std::nullopt : MeaningOf(graph, task.prediction).kind;
    preparation.gives_probabilities =
        task.ends_in_probabilities || (kind && kind->value == OutputKind::kProbabilities);
    if (!preparation.targets().empty())
      RecordClasses(graph, task.prediction, preparation.targets()[0].words);
    graph.EditSignature().preparation = preparation;
  }
  return {DatasetOf(graph, losses, opened, context), losses, summary};
}

}  // namespace

TrainingData OpenTrainingData(Graph& graph, const Sources& sources, const LossRequest& loss,
                              const DataContext& context) {
  Need need = NeedOf(graph, sources, loss, context);
  context.evaluator.Check(graph, need.values);
  Opened opened = OpenInputs(graph, sources, need, context);
  std::string summary;
  if (AreTexts(graph, sources, context.options)) {
    if constexpr (Keeps("text")) text::KeepTokenizer(graph, context.options.text.tokenizer);
    if (need.gets_head) {
      Task& task = opened.task;
      task.prediction_width = OutputsFor(opened.preparation.targets(), loss.attach);
      summary = absl::StrCat("new last layer: ", Counted(task.prediction_width, "output"), " from ",
                             Quoted(graph.NameOf(need.values[0])), "\n");
      AppendClassifier(graph, need.values[0], task.prediction_width, context.evaluator);
      need.values[0] = task.prediction = graph.outputs[0];
    }
  } else if (context.options.scaling.empty() && KeepOwnUnits(opened, graph, context.evaluator)) {
    Warnings repeated;
    opened = OpenInputs(graph, sources, need, {context.options, context.evaluator, repeated});
  }
  return Settle(graph, sources, need, loss, std::move(opened), context, summary);
}

TrainingData OpenPerceptronData(Graph& graph, const Sources& sources, const LossRequest& loss,
                                const PerceptronShape& shape, const DataContext& context) {
  Require(!sources.tables.empty() && sources.arrays.empty() && sources.pictures.empty(),
          "with no model, the data must be a table. Name a model for arrays or pictures.");
  Require(loss.losses.empty() && loss.output.empty(),
          "--loss and --to name a model's values, but no model is given.");
  Require(loss.options.sample_weights.empty(),
          "--sample-weights names an array, but with no model the data is only a table.");
  Require(loss.attach != kDivergence, "a new perceptron cannot learn ", kDivergence,
          ". Name a model.");
  Need need{Use::kTraining, {}, loss.labels, loss.attach};
  Opened opened = OpenInputs(graph, sources, need, context);
  const int64_t outputs = OutputsFor(opened.preparation.targets(), loss.attach);
  const int64_t samples = opened.samples.at(loss.labels)->type().shape[0];
  graph = BuildPerceptron(opened.preparation, outputs, samples, shape, loss.seed);
  DescribeFromNodes(graph);
  need.values = {opened.task.prediction = graph.outputs[0]};
  opened.task.prediction_width = outputs;
  return Settle(graph, sources, need, loss, std::move(opened), context, DescribePerceptron(graph));
}

TrainingData OpenEvaluationData(Graph& graph, const Sources& sources, LossRequest loss,
                                const DataContext& context) {
  const Preparation& stored = graph.signature().preparation;
  if (!sources.only_arrays() && graph.losses.empty() && !stored.labels.empty() &&
      graph.Find(stored.labels) == kNoValue) {  // It was saved without the loss that it trained on.
    loss.labels = stored.labels;
    if (loss.output.empty()) loss.output = stored.prediction;
  }
  Need need = NeedOf(graph, sources, loss, context);
  need.use = Use::kEvaluation;
  Require(!need.gets_head,
          "the model gives a text's features, and no scores. Train it first, which adds a head.");
  context.evaluator.Check(graph, need.values);
  Opened opened = OpenInputs(graph, sources, need, context);
  if (!sources.tables.empty()) RequireKnownWords(graph, sources, opened);
  return Settle(graph, sources, need, loss, std::move(opened), context);
}

Dataset OpenValidationData(const Graph& graph, absl::Span<const ValueId> losses,
                           const Sources& sources, const DataContext& context) {
  DataOptions as_trained = context.options;
  if (!graph.signature().preparation.empty()) as_trained.scaling.clear();
  const Need need{Use::kValidation, {losses.begin(), losses.end()}};
  const Opened opened =
      OpenInputs(graph, sources, need, {as_trained, context.evaluator, context.warnings});
  return DatasetOf(graph, losses, opened, context);
}

}  // namespace flatgrad::runtime
