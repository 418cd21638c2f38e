// The layers of a model that an adapter can update. Internal; a failure is refused (refusal.h).
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

// A product or a convolution of something that is fed with weights that are stored, as floats or
// quantised. It lies in the graph itself or in a branch.
struct Layer {
  // A run of its outputs, which are `count` of the `rows` of a module's weights from `first_row`
  // on.
  struct Part {
    std::string module;
    int64_t count = 0;
    int64_t first_row = 0;
    int64_t rows = 0;
  };

  bool is_conv() const { return node.op == "conv"; }

  std::string function;  // Whose node and values these are, or "".
  Node node;
  ValueId input = kNoValue;
  ValueId result = kNoValue;  // The node's own, or what the same node of the file makes of it.
  bool weights_come_first = false;
  TensorType type;  // Of the weights, as [outputs, inputs, kernel...].

  std::string stored;  // The graph's tensor that holds them, or their codes.
  // If that is just the weights as floats: whether it is [inputs, outputs].
  std::optional<bool> inputs_first;
  bool is_shared = false;  // Something that is no layer reads it too, as an embedding does.
  bool is_last = false;    // It gives an output's scores.
  std::string bias;        // The stored tensor that is added next, or "".

  std::vector<Part> parts;  // In order.
};

// In the graph's order.
std::vector<Layer> FindLayers(const Graph& graph, const Evaluator& evaluator);

// The graph itself for "". Refuses a name that is none of its functions'.
Graph& BodyNamed(Graph& graph, const std::string& function);

// The functions that a node chooses between, if it is a branch.
std::vector<std::string> BranchesOf(const Node& node);

}  // namespace flatgrad::runtime
