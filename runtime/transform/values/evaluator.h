// Some rewrites must learn what a graph's nodes alone do not tell, such as the shape of an output.
// They cannot run a graph, so their caller lends them this. Internal; a failure is refused
// (refusal.h).
#pragma once

#include <functional>

#include "graph/graph.h"

namespace flatgrad::runtime {

class Evaluator {
 public:
  // From the arrays for a graph's inputs to the chosen values. Spare arrays are ignored.
  using Trial = std::function<std::vector<Tensor>(const NamedTensors&)>;

  virtual ~Evaluator() = default;

  // An array may also stand in for one of the stored tensors `variables`. Refuses at once if
  // `values` need an op or an attribute that is unknown.
  virtual Trial Prepare(Graph graph, std::vector<ValueId> values,
                        absl::Span<const ValueId> variables = {}) const = 0;

  // Only refuses, as that would.
  void Check(const Graph& graph, std::vector<ValueId> values) const {
    Prepare(graph, std::move(values));
  }

  // The types that `values` have when the graph is fed `arrays`. Only what decides a shape is run.
  virtual std::vector<TensorType> TypesOf(Graph graph, absl::Span<const ValueId> values,
                                          const NamedTensors& arrays) const = 0;
};

}  // namespace flatgrad::runtime
