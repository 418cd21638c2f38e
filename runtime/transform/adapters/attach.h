// Gives a model a low-rank adapter (graph/adapter.h). Internal; a misfit is refused (refusal.h).
#pragma once

#include "runtime/transform/adapters/layers.h"
#include "runtime/transform/adapters/lora_options.h"

namespace flatgrad::runtime {

// One module's update: alpha / rank * b a.
struct ModuleUpdate {
  Tensor a;
  Tensor b;
  double alpha = 0;
};
using ModuleUpdates = std::map<std::string, ModuleUpdate, std::less<>>;

// Adds updates that start at zero, so that the model's results stay as they are. Every parameter
// must have values. A model that has such an adapter already keeps it.
void AttachNewAdapter(Graph& graph, const LoraOptions& options, uint64_t seed,
                      const Evaluator& evaluator);

// Adds the updates to those of the graph's `layers` that have their modules. They become its only
// parameters, but for a new head and what else the user has named to train.
void AttachUpdates(Graph& graph, absl::Span<const Layer> layers, const ModuleUpdates& updates);

}  // namespace flatgrad::runtime
