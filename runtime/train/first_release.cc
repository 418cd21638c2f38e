#include "flatgrad/runtime/train/first_release.h"

#include "flatgrad/graph/initializer.h"
#include "flatgrad/graph/metadata.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/graph/signature/signature.h"
#include "flatgrad/runtime/choose_values.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::runtime {
namespace {

bool IsWrittenByFirstRelease(const Checkpoint& checkpoint) {
  return !checkpoint.facts.contains(kAllData);
}

bool IsImported(const Graph& model) { return model.metadata.contains(metadata::kImportedFrom); }

}  // namespace

bool BeganInFirstRelease(const Checkpoint& checkpoint) {
  return IsWrittenByFirstRelease(checkpoint) || checkpoint.facts.contains(kBegunBy);
}

void AdaptToFirstRelease(const Checkpoint& checkpoint, Graph& model, TrainOptions& options) {
  RedrawAsVersion1(model, options.seed);
  if (!IsImported(model) || !options.train.empty() || !options.freeze.empty()) return;
  const char* const way_out =
      ". Either the run trained only some parameters, or flatgrad 1.0 read this file's tied or "
      "equal weights otherwise. Then finish the run with 1.0.";
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  std::vector<Tensor> first_weights;
  for (const auto& [name, tensor] : checkpoint.state.weights) {
    const ValueId value = model.Find(name);
    Require(value != kNoValue && leaves[value] != nullptr, "the model has no tensor ", Quoted(name),
            way_out);
    first_weights.push_back(leaves[value]->data);
    options.train.push_back(name);
  }
  // A bias of zeros that the exporter had dropped stays as it is, unless it may be one that the
  // exporter had merged with another.
  const std::vector<bool> needed = model.Ancestors(ChooseLosses(model, options.losses));
  for (const ValueId value : ChooseTrainable(model, {}, {})) {
    if (!needed[value] || checkpoint.state.weights.contains(model.NameOf(value))) continue;
    const Tensor& data = leaves[value]->data;
    const auto is_twin = [&](const Tensor& other) { return other && other.Identical(data); };
    Require(is_twin(Tensor::Zeros(data.type())) && std::ranges::none_of(first_weights, is_twin),
            "it has no weights for ", Quoted(model.NameOf(value)), way_out);
  }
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
