#include "runtime/transform/training/trained_graph.h"

#include "base/refusal.h"
#include "graph/elements.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/training/optimizer.h"

namespace flatgrad::runtime {
namespace {

// Frozen parameters keep their state, and fall behind in their counts of steps.
StoredTraining Continued(const StoredTraining& stored, const TrainedState& state, int64_t steps,
                         int64_t epochs) {
  StoredTraining next = stored;
  next.steps += steps;
  next.epochs += epochs;
  next.steps_by_parameter.clear();
  for (const auto& [name, tensors] : state.optimizer) {
    for (const auto& [parameter, tensor] : tensors) next.state[name][parameter] = tensor;
  }
  if (next.state.empty()) return next;
  for (const auto& [parameter, tensor] : next.state.begin()->second) {
    const auto counted = state.steps.find(parameter);
    const int64_t taken = counted != state.steps.end() ? counted->second
                          : state.steps.empty() && state.weights.contains(parameter) ? steps
                                                                                     : 0;
    const int64_t own = StepsOf(stored, parameter, tensor.size()) + taken;
    if (own != StepsOf(next, parameter, tensor.size())) next.steps_by_parameter[parameter] = own;
  }
  return next;
}

}  // namespace

Graph TrainedGraph(Graph model, const StoredTraining& setup, const TrainedState& state,
                   int64_t steps, int64_t epochs, bool with_optimizer) {
  for (Leaf& leaf : model.leaves) {
    const auto found = state.weights.find(model.NameOf(leaf.value));
    if (found == state.weights.end()) continue;
    leaf.data = found->second.Cast(*leaf.dtype);
    if (AllFinite(leaf.data)) continue;
    RefuseWith(absl::StatusCode::kFailedPrecondition,
               absl::StrCat("parameter ", Quoted(found->first), " is not finite as ",
                            NameOf(*leaf.dtype), " after step ", steps, ". Try a lower rate."));
  }
  if (const std::optional<StoredTraining> stored = StoredTrainingOf(model)) {
    const bool goes_on = with_optimizer && setup.optimizer.name == OptimizerOf(stored->optimizer);
    StoreTraining(goes_on ? Continued(*stored, state, steps, epochs) : Restarted(*stored), model);
  }
  SwitchOffTrainingModes(model);
  return model;
}

NamedTensors Cloned(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.Clone();
  return tensors;
}

}  // namespace flatgrad::runtime
