// From a forward pass, the graph of a whole step: the gradients, their sums over the parts of a
// batch and over processes, and the update. Internal; a misfit is refused (refusal.h).
#pragma once

#include "runtime/transform/training/forward_pass.h"
#include "runtime/transform/training/optimizer.h"

namespace flatgrad::runtime {

// The ops by which processes work together. Whoever runs the graph defines them.
inline constexpr char kMomentsOp[] = "flatgrad.peer_moments";  // A batch norm's, over all of them.
inline constexpr char kOfferOp[] = "flatgrad.offer_gradient";  // Hands one over to be summed.

struct StepOptions {
  Clipping clipping;
  // These matter only to a pass that has parts.
  bool accumulates = false;  // A step has several batches.
  bool has_peers = false;
  bool shares_moments = false;  // The graph knows kMomentsOp already.
};

struct StepValues {
  OptimizerStep optimizer;
  std::vector<ValueId> gradients;  // Of all of a step's samples, for each weight.
  std::vector<Update> sums;        // Of each weight's gradient, over one process's earlier parts.

  // With peers, a run that asks for `offers` gives away each gradient with its sum added. The
  // update then takes the inputs `totals`.
  std::vector<ValueId> offers;
  std::vector<size_t> offer_order;  // The index of each offer's weight.
  std::vector<ValueId> totals;

  // With shared moments, an input: a float64 1, or 0 if the samples only stand in for an empty
  // share.
  ValueId present = kNoValue;
};

// `graph` is the pass's for training.
StepValues AppendStep(Graph& graph, const ForwardPass& pass, const StoredTraining& setup,
                      const StepOptions& options, Warnings* warnings);

// Gradients that come from elsewhere, and what follows from them.
struct OutsideStep {
  std::vector<ValueId> gradients;  // An input for each weight, in any float dtype.
  ValueId scale = kNoValue;        // An input: the float64 scalar that multiplies them.
  OptimizerStep optimizer;         // With Counting::kApart.

  // In place of an update, the scaled gradients may be added to those of earlier batches.
  ValueId kept = kNoValue;  // An input: a float64 1, or 0 to start anew.
  std::vector<Update> sums;
  std::vector<ValueId> checks;  // Scalars, which are finite if those sums are.
};

// Leaves `graph` with no other nodes, and with float32 copies of the 16-bit ones among `weights`.
OutsideStep MakeOutsideStep(Graph& graph, absl::Span<const ValueId> weights,
                            const StoredTraining& setup, const Clipping& clipping);

// The training pass as a model of its own, with the weights and random keys of `leaves`. Its
// parameters are the trained ones, and its inputs the data's.
Graph ReplayGraph(const ForwardPass& pass, absl::Span<const Tensor> leaves);

}  // namespace flatgrad::runtime
