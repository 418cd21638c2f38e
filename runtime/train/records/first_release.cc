#include "runtime/train/records/first_release.h"

#include "base/refusal.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/first_weights.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

bool IsWrittenByFirstRelease(const Checkpoint& checkpoint) {
  return !checkpoint.facts.contains(kAllData);
}

bool IsImported(const Graph& model) { return model.metadata.contains(metadata::kImportedFrom); }

// The reader computes a tied or repeated tensor from one parameter, where 1.0 trained it on its
// own. The run has made them differ, so each of `weights` is stored again. Returns whether any was.
bool StoreJoinedTensors(const NamedTensors& weights, Graph& model) {
  const std::vector<int> producers = model.Producers();
  std::vector<ValueId> joined;
  for (const auto& [name, tensor] : weights) {
    const ValueId value = model.Find(name);
    Require(value != kNoValue, "it is from another model, which had a tensor ", Quoted(name), ".");
    const bool is_stored =
        producers[value] < 0 && model.FindLeaf(value) != nullptr && model.FindLeaf(value)->data;
    Require(
        is_stored || (producers[value] >= 0 && model.nodes[producers[value]].outputs.size() == 1),
        "it is from another model, in which ", Quoted(name), " was a weight.");
    if (!is_stored) joined.push_back(value);
  }
  if (joined.empty()) return false;
  BoundRequest request(RequestValues(model, joined), {});
  request.Run();
  const std::vector<bool> is_joined = Marked(model, joined);
  std::erase_if(model.nodes, [&](const Node& node) { return ProducesAny(node, is_joined); });
  for (const auto& [name, data] : request.Results()) {
    model.leaves.push_back(
        {LeafKind::kParameter, model.Find(name), data.dtype(), data.shape(), data});
  }
  model.EditSignature().tensors.tied.clear();
  return true;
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
  const bool has_joined = StoreJoinedTensors(checkpoint.state.weights, model);
  const bool is_chosen = !options.train.empty() || !options.freeze.empty();
  const std::vector<bool> needed = model.Ancestors(ChooseLosses(model, options.losses));
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  std::map<const void*, std::string> by_elements;
  for (const auto& [name, tensor] : checkpoint.state.weights) {
    by_elements[leaves[model.Find(name)]->data.data()] = name;
  }
  for (const ValueId value : model.LeavesOf(LeafKind::kParameter)) {
    const std::string& name = model.NameOf(value);
    if (!needed[value] || checkpoint.state.weights.contains(name)) continue;
    const Tensor& data = leaves[value]->data;
    // The reader splits a tensor that an exporter merged into copies that share its elements.
    if (const auto original = by_elements.find(data.data()); original != by_elements.end()) {
      CopyState(original->second, name, checkpoint);
      continue;
    }
    // 1.0 took some parameters for constants. But this may be a merged copy of a joined tensor,
    // whose trained values fit no parameter of today's.
    Require(
        is_chosen || !has_joined || data.size() == 1 || data.Identical(Tensor::Zeros(data.type())),
        "it has no weights for ", Quoted(name), ". Finish the run with flatgrad 1.0.");
  }
  options.train.clear();
  options.freeze.clear();
  for (const auto& [name, tensor] : checkpoint.state.weights) options.train.push_back(name);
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
