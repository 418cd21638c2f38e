#include "runtime/train/loop/outside_gradients.h"

#include "base/refusal.h"
#include "base/spelling.h"
#include "graph/metadata.h"
#include "graph/signature.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/values/choose_values.h"
#include "runtime/transform/values/value_names.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::runtime {

OutsideGradients::OutsideGradients(const Graph& model, const TrainOptions& options)
    : model_(model),
      leaves_(IndexLeaves(model)),
      trains_(Marked(model, ChooseTrainable(model, options.train, options.freeze))) {
  // An importer has made parameters of just those that their framework trains.
  if (model.metadata.contains(metadata::kImportedFrom)) return;
  for (const ValueId statistic : BatchNormStatistics(model)) trains_[statistic] = false;
}

NamedTensors OutsideGradients::Check(const NamedTensors& arrays) {
  NamedTensors gradients;
  NamedTensors foreign;
  for (const auto& [name, array] : arrays) {
    Require(IsFloat(array.dtype()), "the gradient of ", Quoted(name), " is not a float array.");
    const ValueId value = model_.Find(name);
    const bool is_stored =
        value != kNoValue && leaves_[value] != nullptr && leaves_[value]->kind != LeafKind::kInput;
    (is_stored ? gradients : foreign)[name] = array;
  }
  if (!foreign.empty()) {
    for (const auto& [name, array] : FromModule(foreign)) {
      Require(gradients.emplace(name, array).second, "the gradient of ", Quoted(name),
              " is given under the graph's name and under its module's.");
    }
  }
  std::erase_if(gradients, [&](const auto& named) { return !trains_[model_.Find(named.first)]; });
  for (const auto& [name, array] : gradients) {
    const Tensor& weight = leaves_[model_.Find(name)]->data;
    if (array.shape() == weight.shape()) continue;
    Refuse("the weight ", Quoted(name), " is ", ToString(weight.type()), ", but its gradient is ",
           ToString(array.type()), ".");
  }
  if (gradients.empty()) Refuse("none of the gradients is for a weight that trains.");
  return gradients;
}

NamedTensors OutsideGradients::FromModule(const NamedTensors& arrays) {
  if (!zeros_) {
    zeros_ = model_;
    for (Leaf& leaf : zeros_->leaves) {
      if (leaf.data && trains_[leaf.value]) {
        leaf.data = Tensor::Zeros({Promote(leaf.data.dtype(), kFloat32), leaf.data.shape()});
      }
    }
  }
  PlacedWeights placed = PlaceModuleWeights(*zeros_, arrays);
  for (const std::string& name : placed.spare) {
    Refuse("there is a gradient for ", Quoted(name), ", but no such weight.",
           DidYouMean(name, WeightNames(model_)));
  }
  for (const auto& [name, array] : placed.values) {
    const StoredTensor* record = model_.signature().tensors.Find(name);
    Require(record == nullptr || !record->folded_norm, "the exporter folded a batch norm into ",
            Quoted(name), ", so the module's gradients are not this model's.");
  }
  return std::move(placed.values);
}

}  // namespace flatgrad::runtime
