// The nodes that act otherwise in training than in inference: dropout, batch norm and the random
// ops. Internal.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "ops/language/op.h"
#include "runtime/train/step/stepper.h"
#include "runtime/transform/batches/part_inputs.h"

namespace flatgrad::runtime {

// The record of the node's op if it is a batch norm or takes a key; else null.
const ops::Op* ModalOp(const Graph& graph, const Node& node);
// The functions that hold such nodes, or use a function that does.
std::set<std::string> ModalFunctions(const Graph& graph);
// For a dropout or a batch norm.
void SetMode(Node& node, absl::string_view op, bool training);

// For a model that has trained: the dropouts and batch norms that name training mode leave it, and
// the signature lists them. The other puts them back, for the model to train again.
void SwitchOffTrainingModes(Graph& graph);
void RestoreTrainingModes(Graph& graph);

// Replaces each call of a function that holds such nodes by its body, so that every call can have
// keys and statistics of its own. A function with its own partner stays whole.
void InlineModalCalls(Graph& graph);

// The leaves of `graph` that batch norms track in training mode.
std::vector<ValueId> BatchNormStatistics(const Graph& graph);

class Modes {
 public:
  // Finds the nodes that `losses` need. `asked` is TrainOptions::training_mode.
  Modes(const Graph& graph, absl::Span<const ValueId> losses, std::optional<bool> asked,
        Warnings* warnings = nullptr);

  // The leaves that are batch norms' means and variances, which no optimizer should touch.
  const std::vector<ValueId>& Statistics() const { return statistics_; }
  bool HasInnerBatchNorms() const { return has_inner_norms_; }  // That train, in branches or loops.
  // An output of each other batch norm that trains, in the graph's order.
  std::vector<ValueId> BatchNorms() const;

  // These take the constructor's graph, or one that has grown from it.
  void SetInference(Graph& graph) const;
  void SetTraining(Graph& graph) const;
  // Gives `keys` to the random nodes that have no key, or have `graph_key`.
  void SetKeys(Graph& graph, const RandomKeys& keys, ValueId graph_key, const Dataset& data) const;

 private:
  struct Found {
    ValueId output;  // By which the node is found again.
    Node node;       // As it was given.
    absl::string_view op;
    bool trains;
  };

  std::optional<bool> asked_;
  std::vector<Found> found_;
  std::vector<ValueId> statistics_;
  bool has_inner_norms_ = false;
};

}  // namespace flatgrad::runtime
