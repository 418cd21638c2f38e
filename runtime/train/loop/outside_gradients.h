// Holds the gradients that a caller brings against the weights that train. Internal; a misfit is
// refused (refusal.h).
#pragma once

#include "runtime/train/options.h"

namespace flatgrad::runtime {

class OutsideGradients {
 public:
  // `model` must outlive this.
  OutsideGradients(const Graph& model, const TrainOptions& options);

  // `arrays` go by the graph's names, or by the names and layouts of the module that it was
  // exported from. The result has the former, and leaves out the stored tensors that do not train.
  NamedTensors Check(const NamedTensors& arrays);

 private:
  NamedTensors FromModule(const NamedTensors& arrays);

  const Graph& model_;
  std::vector<const Leaf*> leaves_;  // By value,
  std::vector<bool> trains_;         // as is this.
  std::optional<Graph> zeros_;       // The model with zeros for its weights.
};

}  // namespace flatgrad::runtime
