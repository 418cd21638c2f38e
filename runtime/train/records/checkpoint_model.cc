#include "runtime/train/records/checkpoint_model.h"

#include "base/refusal.h"
#include "runtime/transform/signature/from_nodes.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

void TakeWeights(const Checkpoint& checkpoint, Graph& model) {
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  const auto check = [&](const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      const Leaf* leaf = model.Find(name) == kNoValue ? nullptr : leaves[model.Find(name)];
      // 16-bit weights train as float32.
      Require(leaf != nullptr && leaf->kind != LeafKind::kInput && tensor.shape() == leaf->shape &&
                  (tensor.dtype() == leaf->dtype ||
                   (tensor.dtype() == kFloat32 && IsHalf(*leaf->dtype))),
              "it is from another model, in which ", Quoted(name), " was a weight of ",
              ToString(tensor.type()), ".");
    }
  };
  check(checkpoint.state.weights);
  check(checkpoint.gathered.sums);
  for (const auto& [name, tensors] : checkpoint.state.optimizer) check(tensors);
  for (Leaf& leaf : model.leaves) {
    const auto found = checkpoint.state.weights.find(model.NameOf(leaf.value));
    if (found == checkpoint.state.weights.end()) continue;
    leaf.data = found->second.Cast(*leaf.dtype).Clone();  // The file's bytes may then go.
    leaf.initializer.clear();
  }
}

Graph ModelIn(const Checkpoint& checkpoint) {
  if (!checkpoint.model) {
    Graph weights;
    for (const auto& [name, tensor] : checkpoint.state.weights) {
      weights.AppendLeaf(LeafKind::kParameter, name, tensor.Clone());
    }
    return weights;
  }
  Graph model = *checkpoint.model;
  for (Leaf& leaf : model.leaves) {
    if (leaf.data) leaf.data = leaf.data.Clone();
  }
  TakeWeights(checkpoint, model);
  StoredTraining setup;
  if (checkpoint.facts.contains(kOptimizerFact)) {
    setup.optimizer.name = checkpoint.facts.at(kOptimizerFact);
  }
  TrainedState state = checkpoint.state;
  for (const Leaf& leaf : model.leaves) {
    const auto found = state.weights.find(model.NameOf(leaf.value));
    if (found != state.weights.end()) found->second = leaf.data;
  }
  const RunPlace& place = checkpoint.place;
  model = TrainedGraph(std::move(model), setup, state, place.now.step, std::ssize(place.epochs));
  DescribeFromNodes(model);
  return model;
}

std::vector<std::pair<std::string, std::string>> Describe(const Checkpoint& checkpoint) {
  const RunPlace& place = checkpoint.place;
  std::vector<std::pair<std::string, std::string>> rows = {
      {"steps", absl::StrCat(place.now.step)},
      {"finished epochs", absl::StrCat(place.epochs.size())}};
  const TrainProgress& last =
      place.now.samples > 0 || place.epochs.empty() ? place.now : place.epochs.back();
  if (last.samples > 0) rows.emplace_back("loss", absl::StrCat(last.loss));
  if (last.validation_loss)
    rows.emplace_back("validation loss", absl::StrCat(*last.validation_loss));
  if (last.accuracy) rows.emplace_back("accuracy", absl::StrCat(100 * *last.accuracy, "%"));
  for (const char* fact : {"optimizer settings", "batch", "samples", "seed"}) {
    if (checkpoint.facts.contains(fact)) rows.emplace_back(fact, checkpoint.facts.at(fact));
  }
  return rows;
}

}  // namespace flatgrad::runtime
