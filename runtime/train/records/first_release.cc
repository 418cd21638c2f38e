#include "runtime/train/records/first_release.h"

#include "base/refusal.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/train/data/trials.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/values/walk.h"
#include "runtime/transform/weights/untie.h"

namespace flatgrad::runtime {
namespace {

bool IsWrittenByFirstRelease(const Checkpoint& checkpoint) {
  return !checkpoint.facts.contains(kAllData);
}

bool IsImported(const Graph& model) { return model.metadata.contains(metadata::kImportedFrom); }

// Those of `weights` that 1.0 trained on their own, but the reader computes from another parameter.
std::vector<ValueId> JoinedTensors(const NamedTensors& weights, const Graph& model) {
  const std::vector<int> producers = model.Producers();
  std::vector<ValueId> joined;
  for (const auto& [name, tensor] : weights) {
    const ValueId value = model.Find(name);
    Require(value != kNoValue, "it is from another model, which had a tensor ", Quoted(name), ".");
    const bool is_computed = producers[value] >= 0;
    Require(is_computed ? model.nodes[producers[value]].outputs.size() == 1
                        : model.FindLeaf(value) != nullptr && model.FindLeaf(value)->data,
            "it is from another model, in which ", Quoted(name), " was a weight.");
    if (is_computed) joined.push_back(value);
  }
  return joined;
}

// What may be an exporter's merged copy of a joined tensor: a value that meets the data on the way
// to `losses`, and follows from stored tensors alone, one of which the run did not know.
std::vector<ValueId> PossibleCopies(const NamedTensors& weights, const Graph& model,
                                    absl::Span<const ValueId> losses) {
  std::vector<ValueId> unknown = model.LeavesOf(LeafKind::kParameter);
  std::erase_if(unknown, [&](ValueId value) { return weights.contains(model.NameOf(value)); });
  const std::vector<bool> is_new = Descendants(model, unknown);
  const std::vector<bool> is_fed = Descendants(model, model.LeavesOf(LeafKind::kInput));
  const std::vector<bool> needed = model.Ancestors(losses);
  std::vector<bool> meets_data(model.value_count());
  for (const Node& node : model.nodes) {
    if (ProducesAny(node, needed) && ReadsAny(node, is_fed)) MarkOperands(node, meets_data);
  }
  std::vector<ValueId> values;
  for (ValueId value = 0; value < model.value_count(); ++value) {
    if (weights.contains(model.NameOf(value))) continue;
    if (meets_data[value] && is_new[value] && !is_fed[value]) values.push_back(value);
  }
  return values;
}

void CopyState(const std::string& from, const std::string& to, Checkpoint& checkpoint) {
  const auto copy = [&](NamedTensors& tensors) {
    if (tensors.contains(from)) tensors[to] = tensors[from];
  };
  copy(checkpoint.state.weights);
  copy(checkpoint.best);
  for (auto& [state, tensors] : checkpoint.state.optimizer) copy(tensors);
}

}  // namespace

bool BeganInFirstRelease(const Checkpoint& checkpoint) {
  return IsWrittenByFirstRelease(checkpoint) || checkpoint.facts.contains(kBegunBy);
}

void AdaptToFirstRelease(Checkpoint& checkpoint, Graph& model, TrainOptions& options) {
  RedrawAsVersion1(model, options.seed);
  if (!IsImported(model)) return;
  const NamedTensors& weights = checkpoint.state.weights;
  const std::vector<ValueId> losses = ChooseLosses(model, options.losses);
  // The run has made these differ from their parameters, so they are stored again.
  const std::vector<ValueId> joined = JoinedTensors(weights, model);
  if (!joined.empty()) {
    Untie(model, joined,
          IsWrittenByFirstRelease(checkpoint) ? PossibleCopies(weights, model, losses)
                                              : std::vector<ValueId>(),
          TrialsFor(options));
  }
  const bool is_chosen = !options.train.empty() || !options.freeze.empty();
  const std::vector<bool> needed = model.Ancestors(losses);
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  std::map<const void*, std::string> by_elements;
  for (const auto& [name, tensor] : weights) {
    by_elements[leaves[model.Find(name)]->data.data()] = name;
  }
  for (const ValueId value : model.LeavesOf(LeafKind::kParameter)) {
    const std::string& name = model.NameOf(value);
    if (!needed[value] || weights.contains(name)) continue;
    const Tensor& data = leaves[value]->data;
    // The reader splits a tensor that an exporter merged into copies that share its elements.
    if (const auto original = by_elements.find(data.data()); original != by_elements.end()) {
      CopyState(original->second, name, checkpoint);
      continue;
    }
    // 1.0 took some parameters for constants. But if this went into a joined tensor's merged copy
    // that was not found, the copy would lose what it has learnt.
    Require(is_chosen || joined.empty() || data.size() == 1 ||
                data.Identical(Tensor::Zeros(data.type())),
            "it has no weights for ", Quoted(name), ". Finish the run with flatgrad 1.0.");
  }
  options.train.clear();
  options.freeze.clear();
  for (const auto& [name, tensor] : weights) options.train.push_back(name);
  KeepTrainable(model, options.train);
}

void ExcuseFirstRelease(Checkpoint& checkpoint, const Graph& model, const RunFacts& identity,
                        Warnings& warnings) {
  if (!IsWrittenByFirstRelease(checkpoint)) return;
  const auto excuse = [&](const char* fact) {
    const auto old = checkpoint.facts.extract(fact);
    return old && old.mapped() != identity.at(fact);
  };
  if (IsImported(model) && excuse("nodes")) {
    excuse("first weights");
    warnings.emplace_back(
        "the checkpoint is from flatgrad 1.0, which read this kind of model otherwise, so only the "
        "names and types of its weights show that it is from this one.");
  }
  if (model.signature().preparation.picture && excuse("data")) {
    warnings.emplace_back(
        "the checkpoint is from flatgrad 1.0, which prepared pictures otherwise, so only their "
        "number shows that they are the same.");
  }
}

}  // namespace flatgrad::runtime
