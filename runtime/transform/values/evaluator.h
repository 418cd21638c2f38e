// Some rewrites must learn what a graph's nodes alone do not tell, such as the shape of an output.
// They cannot run a graph, so their caller lends them this. Internal; a failure is refused
// (refusal.h).
#pragma once

#include <functional>

#include "absl/functional/function_ref.h"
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
  virtual void Check(const Graph& graph, std::vector<ValueId> values) const = 0;

  // The types that `values` have when the graph is fed `arrays`. Only what decides a shape is run.
  virtual std::vector<TensorType> TypesOf(const Graph& graph, absl::Span<const ValueId> values,
                                          const NamedTensors& arrays) const = 0;

  // What `make` gives for the graph that it is handed, which equals `graph`. If the evaluator keeps
  // a model's work, that may be what an earlier call got, or what another call uses now. So the
  // `question` must tell all else on which it depends. The result may be used while `graph` lives.
  using Maker = absl::FunctionRef<std::shared_ptr<const void>(const std::shared_ptr<const Graph>&)>;
  template <typename Made>
  std::shared_ptr<const Made> Recall(const Graph& graph, const std::string& question,
                                     Maker make) const {
    return std::static_pointer_cast<const Made>(RecallAny(graph, question, make));
  }

 private:
  virtual std::shared_ptr<const void> RecallAny(const Graph& graph, const std::string& question,
                                                Maker make) const = 0;
};

}  // namespace flatgrad::runtime
