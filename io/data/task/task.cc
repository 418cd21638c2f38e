#include "io/data/task/task.h"

#include "io/data/task/classes.h"
#include "io/data/task/picture_input.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/classifier.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/text_feed.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

Slot SlotOf(const Graph& graph, const Leaf& leaf) {
  Slot slot{graph.NameOf(leaf.value), leaf.dtype};
  const Ports& ports = graph.signature().ports;
  const int64_t axis = ports.BatchAxisOf(slot.name);
  if (leaf.shape && axis >= 0 && axis < std::ssize(*leaf.shape)) {
    Shape sample = *leaf.shape;
    sample.erase(sample.begin() + axis);
    slot.shape = sample;
  }
  if (const auto found = ports.inputs.find(slot.name); found != ports.inputs.end()) {
    slot.scales_itself = found->second.scales_itself;
  }
  return slot;
}

// Those that have no default, and are no scalar.
std::vector<const Leaf*> SampleInputs(const Graph& graph, absl::Span<const ValueId> values) {
  std::vector<const Leaf*> inputs = NeededInputs(graph, values);
  std::erase_if(inputs, [](const Leaf* leaf) { return leaf->data || leaf->shape == Shape(); });
  return inputs;
}

// The first value that comes from the features alone, and is read by a node that knows the labels.
ValueId WhereLabelsMeet(const Graph& graph, ValueId features, ValueId labels) {
  const std::vector<bool> from_features = Descendants(graph, {features});
  const std::vector<bool> from_labels = Descendants(graph, {labels});
  for (const Node& node : graph.nodes) {
    if (!ProducesAny(node, from_labels)) continue;
    for (const ValueId input : node.inputs) {
      if (input != kNoValue && from_features[input] && !from_labels[input]) return input;
    }
  }
  return kNoValue;
}

// The input that reaches the values through the fewest nodes, and of two such the later.
const Leaf* LabelsAmong(const Graph& graph, absl::Span<const Leaf* const> inputs) {
  const Leaf* nearest = nullptr;
  int64_t fewest = graph.value_count();
  for (const Leaf* leaf : inputs) {
    const int64_t reached = std::ranges::count(Descendants(graph, {leaf->value}), true);
    if (reached <= fewest) std::tie(nearest, fewest) = std::pair(leaf, reached);
  }
  return nearest;
}

// The type of `value` for a batch of zeros, if the declared shapes tell it.
std::optional<TensorType> TrialType(const Graph& graph, ValueId value, const DataContext& context) {
  const absl::StatusOr<TensorType> type = Guarded([&] {
    NamedTensors zeros;
    for (const Leaf* leaf : NeededInputs(graph, {value})) {
      if (leaf->data || MayBeLeftOut(graph, *leaf)) continue;
      Shape shape = leaf->shape.value_or(Shape());
      if (shape.size() == 4 &&
          graph.signature().ports.BatchAxisOf(graph.NameOf(leaf->value)) == 0 &&
          std::ranges::count(shape, kAnySize) > 1) {
        std::ranges::copy(
            PictureShapeFor(SlotOf(graph, *leaf), graph.signature().preparation, context.options),
            shape.begin() + 1);
      }
      std::ranges::replace(shape, kAnySize, 1);
      zeros[graph.NameOf(leaf->value)] = Tensor::Zeros({leaf->dtype.value_or(kFloat32), shape});
    }
    return context.evaluator.TypesOf(graph, {value}, zeros)[0];
  });
  return type.ok() ? std::optional(*type) : std::nullopt;
}

void SetPrediction(const Graph& graph, ValueId prediction, bool has_squared_error,
                   const DataContext& context, Task& task) {
  task.prediction = prediction;
  const absl::Span<const Feature> trained = graph.signature().preparation.targets();
  if (!trained.empty()) task.known_classes.push_back(trained[0].words);
  task.known_classes.push_back(StatedClasses(graph, prediction));
  std::erase_if(task.known_classes, [](const auto& classes) { return classes.size() < 2; });
  if (prediction == kNoValue) return;
  const std::optional<TensorType> type = TrialType(graph, prediction, context);
  if (type && !type->shape.empty())
    task.prediction_width = ElementCount(IntSpan(type->shape).subspan(1));
  const auto kind = MeaningOf(graph, prediction).kind;
  task.ends_in_probabilities = kind && kind->value == OutputKind::kProbabilities;
  task.is_linear_regression = has_squared_error && kind && kind->value == OutputKind::kValue &&
                              std::ranges::none_of(task.features, [](const Slot& slot) {
                                return slot.scales_itself.has_value();
                              });
}

}  // namespace

int64_t Slot::width() const {
  return shape && std::ranges::count(*shape, kAnySize) == 0 ? ElementCount(*shape) : 0;
}

bool IsLoss(const Graph& graph, ValueId value, const DataContext& context) {
  if (std::ranges::count(graph.losses, value) > 0) return true;
  const std::optional<TensorType> type = TrialType(graph, value, context);
  return type ? type->shape.empty() : SampleInputs(graph, {value}).size() > 1;
}

Task TaskOfValues(const Graph& graph, absl::Span<const ValueId> values,
                  const DataContext& context) {
  Task task;
  std::vector<const Leaf*> inputs = SampleInputs(graph, values);
  const std::optional<Classifier> classifier = FindClassifier(graph, values);
  const auto is_loss = [&](ValueId value) { return IsLoss(graph, value, context); };
  const Leaf* labels = nullptr;
  if (inputs.size() > 1 && (classifier || std::ranges::any_of(values, is_loss))) {
    std::vector<const Leaf*> open = classifier ? SampleInputs(graph, {classifier->labels}) : inputs;
    std::erase_if(open, [&](const Leaf* leaf) { return IsOfTokens(graph, *leaf); });
    labels = LabelsAmong(graph, open);
    std::erase(inputs, labels);
  }
  for (const Leaf* leaf : inputs) task.features.push_back(SlotOf(graph, *leaf));
  if (labels == nullptr) return task;
  task.labels = SlotOf(graph, *labels);
  if (classifier || !task.labels->takes_floats()) task.has_classes = true;
  const Walk walk(graph);
  const ValueId met =
      classifier ? classifier->scores : WhereLabelsMeet(graph, inputs[0]->value, labels->value);
  const bool has_squared_error =
      values.size() == 1 && walk.MadeBy(values[0], {"mean_squared_error"}) != nullptr;
  SetPrediction(graph, classifier ? met : walk.Skip(met, {"log"}), has_squared_error, context,
                task);
  // Another loss than a cross-entropy pulls a lone score to 0 or 1 itself.
  task.ends_in_probabilities |= !classifier && task.prediction_width == 1;
  return task;
}

Task TaskOfOutput(const Graph& graph, ValueId output, const std::string& attach,
                  const std::string& labels, const DataContext& context) {
  Task task{.labels = Slot{labels}, .attaches = true};
  for (const Leaf* leaf : SampleInputs(graph, {output}))
    task.features.push_back(SlotOf(graph, *leaf));
  if (!attach.empty()) task.has_classes = HasClasses(attach);
  SetPrediction(graph, output, BearsScaledLabels(attach), context, task);
  return task;
}

}  // namespace flatgrad::runtime
