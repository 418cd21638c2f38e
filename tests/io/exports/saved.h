// Saves a graph as ONNX, and holds the file against libonnx's checker and against the graph.
//
// If FLATGRAD_SAVED_CASES names a folder, each file goes there too, with its inputs and the right
// outputs, for in_onnx_runtime.py.
#pragma once

#include <gmock/gmock.h>

#include "graph/graph.h"
#include "tests/graph/helpers.h"

namespace flatgrad::testing {

class Saved {
 public:
  // Throws a Refusal where the graph is refused.
  explicit Saved(Graph graph, const NamedTensors& example = {});

  // Expects the graph's outputs from the file. Throws a Refusal where either refuses the inputs.
  void ExpectSame(const NamedTensors& fed, double tolerance = 2e-5) const;

  int Count(absl::string_view onnx_op) const;  // In the outermost graph.
  Shape ShapeOf(absl::string_view input) const;

  std::vector<std::string> warnings;
  Graph read;  // From the file.

 private:
  ScratchFolder folder_;
  Graph graph_;
};

// Its outputs are the gradients of the sum of the squares of `graph`'s.
Graph WithGradients(Graph graph, const std::vector<std::string>& wrt);

}  // namespace flatgrad::testing
