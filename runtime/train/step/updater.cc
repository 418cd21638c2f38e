#include "runtime/train/step/updater.h"

#include <algorithm>

#include "base/joined.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

Updater::Updater(const Graph& model, absl::Span<const std::string> weights,
                 const StoredTraining& setup, const TrainOptions& options)
    : names_(weights.begin(), weights.end()),
      earlier_steps_(setup.steps),
      graph_(std::make_shared<Graph>(model)) {
  std::vector<ValueId> values;
  for (const std::string& name : names_) values.push_back(model.Find(name));
  step_ = MakeOutsideStep(*graph_, values, setup, {options.clip_value, options.clip_norm});
  const OptimizerStep& optimizer = step_.optimizer;

  std::map<ValueId, std::pair<std::string, std::string>> places;
  for (const ValueId value : values) places[value] = {"", model.NameOf(value)};
  for (const auto& [name, weight, variable] : optimizer.states) places[variable] = {name, weight};
  std::vector<ValueId> variables;
  for (const auto& update : optimizer.updates) {
    variables.push_back(update.variable);
    places_.push_back(places.at(update.variable));
  }
  leaves_.resize(graph_->value_count());
  for (Leaf& leaf : graph_->leaves) {
    if (places.contains(leaf.value)) leaves_[leaf.value] = std::exchange(leaf.data, Tensor());
  }
  for (const ValueId value : values) types_.push_back(leaves_[value].type());
  for (const ValueId input : {optimizer.rate, step_.scale, step_.kept}) {
    leaves_[input] = Tensor::Zeros({kFloat64, {}});
  }
  for (const ValueId input : optimizer.steps) leaves_[input] = Tensor::Zeros({kInt64, {}});
  add_.emplace(graph_, step_.checks, step_.sums, variables, leaves_, options);
  update_.emplace(graph_, Joined(optimizer.update_sums, optimizer.clipped_sums), optimizer.updates,
                  variables, leaves_, options);
}

void Updater::Feed(const NamedTensors& gradients, double scale) {
  for (size_t index = 0; index < names_.size(); ++index) {
    leaves_[step_.gradients[index]] = gradients.at(names_[index]);
  }
  leaves_[step_.scale].Set(0, scale);
}

NamedTensors Updater::Add(const NamedTensors& sums, const NamedTensors& gradients, double scale) {
  Feed(gradients, scale);
  leaves_[step_.kept].Set(0, sums.empty() ? 0 : 1);
  for (size_t index = 0; index < names_.size(); ++index) {
    Tensor& sum = leaves_[step_.sums[index].variable];
    if (!sums.empty()) sum = sums.at(names_[index]);
    if (!sum) sum = Tensor::Zeros(types_[index]);
  }
  const bool is_finite = std::ranges::all_of(add_->Run(), AllFinite);
  NamedTensors next;
  for (size_t index = 0; index < names_.size(); ++index) {
    const Tensor& sum = next[names_[index]] = add_->pending()[index];
    if (is_finite || AllFinite(sum)) continue;  // A check may also overflow by itself.
    RefuseStep(gradients, "the sum of the gradients of " + Quoted(names_[index]));
  }
  return next;
}

void Updater::KeepSums(NamedTensors& sums) {
  add_->Commit();
  for (size_t index = 0; index < names_.size(); ++index) {
    sums[names_[index]] = leaves_[step_.sums[index].variable];
  }
}

Tensor& Updater::PlaceOf(size_t update, TrainedState& state) const {
  const auto& [name, weight] = places_[update];
  return name.empty() ? state.weights[weight] : state.optimizer[name][weight];
}

void Updater::Update(const NamedTensors& gradients, double scale, double rate,
                     TrainedState& state) {
  const OptimizerStep& optimizer = step_.optimizer;
  Feed(gradients, scale);
  leaves_[optimizer.rate].Set(0, rate);
  for (size_t index = 0; index < names_.size(); ++index) {
    *leaves_[optimizer.steps[index]].mutable_data<int64_t>() =
        earlier_steps_ + state.steps[names_[index]] + 1;
  }
  for (size_t index = 0; index < places_.size(); ++index) {
    Tensor& leaf = leaves_[optimizer.updates[index].variable];
    Tensor& place = PlaceOf(index, state);
    if (!place) place = leaf.Clone();  // The model's own must not be overwritten.
    leaf = place;
  }
  const absl::Span<const Tensor> checks = update_->Run();
  if (!std::ranges::all_of(checks.subspan(optimizer.update_sums.size()), AllFinite)) {
    RefuseStep(gradients, "the sum of the gradients");
  }
  const bool is_finite = std::ranges::all_of(checks, AllFinite);
  for (size_t index = 0; !is_finite && index < places_.size(); ++index) {
    if (AllFinite(update_->pending()[index])) continue;
    RefuseStep(gradients, "the update of " + Quoted(places_[index].second));
  }
  update_->Commit();
  for (size_t index = 0; index < places_.size(); ++index) {
    PlaceOf(index, state) = leaves_[optimizer.updates[index].variable];
  }
  for (const std::string& name : names_) ++state.steps[name];
}

void Updater::RefuseStep(const NamedTensors& gradients, const std::string& result) const {
  const auto bad = std::ranges::find_if_not(
      names_, [&](const std::string& name) { return AllFinite(gradients.at(name)); });
  RefuseWith(absl::StatusCode::kFailedPrecondition,
             absl::StrCat(bad == names_.end() ? result : "the gradient of " + Quoted(*bad),
                          " is not finite, so no weight has changed."));
}

}  // namespace flatgrad::runtime
