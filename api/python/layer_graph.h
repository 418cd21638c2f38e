// The engine's side of flatgrad.torch.Layer: a model whose weights are its caller's, and are read
// in place by each forward and backward pass. It knows nothing of Python, and refuses (refusal.h).
#pragma once

#include "api/cpp/job.h"
#include "flatgrad/model.h"
#include "runtime/execute/sessions/two_passes.h"

namespace flatgrad::python {

// For one mode, and one choice of the operands that want gradients. The operands are the model's
// inputs, then its weights, and then a key if the passes are random.
struct Passes {
  std::shared_ptr<const Graph> graph;
  std::vector<Leaf> declared;   // The first operands, as the graph has them.
  std::vector<size_t> floats;   // The outputs that take upstreams.
  std::vector<size_t> updated;  // The operands whose next values follow the outputs.
  bool is_random = false;
  std::unique_ptr<runtime::TwoPasses> two;
};

class LayerGraph {
 public:
  // It keeps nothing of the parameters' elements.
  explicit LayerGraph(const Model& model);

  std::vector<std::string> inputs() const;
  std::vector<std::string> outputs() const;
  bool has_statistics() const;
  bool trains() const;  // Whether any node is in training mode.

  struct Weight {
    std::string name;  // In the module.
    bool trains;
    bool is_transposed;  // The module has the transpose of `elements`.
    Tensor elements;
  };
  // Copies of those in `model`, which is the one that this was made from.
  std::vector<Weight> WeightsOf(const Model& model) const;
  // From weights in the graph's own layouts.
  Model WithWeights(absl::Span<const Tensor> weights) const;

  // `example` and `wanted` have an entry for each input, and then for each weight.
  std::shared_ptr<Passes> Prepare(absl::Span<const Tensor> example, const std::vector<bool>& wanted,
                                  bool training, std::vector<std::string>& warnings) const;

 private:
  std::vector<ValueId> Outputs() const;
  // Its record, if it is all of one tensor of the module.
  const StoredTensor* WholeInModule(ValueId value) const;

  Graph graph_;
  api::Heritage heritage_;
  std::vector<ValueId> inputs_;
  std::vector<ValueId> weights_;  // The parameters, and then the batch norms' statistics.
};

}  // namespace flatgrad::python
