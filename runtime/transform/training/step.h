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
  std::vector<Update> sums;  // Of each weight's gradient, over one process's earlier parts.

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

// The training pass as a model of its own, with the weights and random keys of `leaves`. Its
// parameters are the trained ones, and its inputs the data's.
Graph ReplayGraph(const ForwardPass& pass, absl::Span<const Tensor> leaves);

}  // namespace flatgrad::runtime
