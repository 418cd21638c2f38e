// The nodes that act otherwise in training than in inference: dropout, batch norm and the random
// ops. Internal.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "ops/language/op.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// The record of the node's op if it is a batch norm or takes a key; else null.
const ops::Op* ModalOp(const Graph& graph, const Node& node);
// The functions that hold such nodes, or use a function that does.
std::set<std::string> ModalFunctions(const Graph& graph);

// Whether a layer trains when its graph does. Unless that is `asked` for all, a node that names its
// mode keeps it, and the others train unless the model is imported.
bool Trains(const Graph& graph, const Node& node, std::optional<bool> asked);

// Gives a dropout or a batch norm that mode. A dropout keeps one that is fed, unless it is `asked`.
void SetTrainingMode(const Graph& graph, Node& node, std::optional<bool> asked);

// For a model that has trained: the dropouts and batch norms that name training mode leave it, and
// the signature lists them. The other puts them back, for the model to train again.
void SwitchOffTrainingModes(Graph& graph);
void RestoreTrainingModes(Graph& graph);

// Replaces each call of a function that holds such nodes by its body, so that every call can have
// keys and statistics of its own. A function with its own partner stays whole.
void InlineModalCalls(Graph& graph);

// The leaves of `graph` that batch norms track in training mode.
std::vector<ValueId> BatchNormStatistics(const Graph& graph);

struct RandomKeys {
  ValueId step;    // An int64 scalar, for nodes that do not depend on the samples.
  ValueId placed;  // int64[3]: that key, and a part's first sample and size (see random_uniform).
  ValueId part;    // A scalar that differs between parts, for other readers of the graph's key.
};

class Modes {
 public:
  // Finds the nodes that `losses` need. `asked` is as for Trains.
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
  // Gives `keys` to the random nodes that have no key, or have `graph_key`. `sampled` are the
  // inputs that have samples.
  void SetKeys(Graph& graph, const RandomKeys& keys, ValueId graph_key,
               absl::Span<const ValueId> sampled) const;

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

// Gives each `if`, `while` and `scan` that `losses` need copies of its functions in which dropout
// and batch norm train, and random nodes without a key draw anew for each call and iteration from
// the int64 scalar `key`. `asked` is as for Trains. Warns of the nodes that it cannot reach.
void SetTrainingInBodies(Graph& graph, absl::Span<const ValueId> losses, ValueId key,
                         std::optional<bool> asked, Warnings* warnings);

}  // namespace flatgrad::runtime
