// The reference evaluator: node by node, unfused, unsimplified and serial, from each op's plain
// definition. It is the oracle for the compiler and for fused kernels. Internal.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "graph/graph.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::runtime {

class Vocabulary;

struct ReferenceOptions {
  bool float64 = false;  // Widens every float that is fed or stored.
  ops::RunControl control;
};

// The values of `outputs`. What is in `fed` replaces the leaf of that name, unchecked.
absl::StatusOr<std::vector<Tensor>> EvaluateReference(const Graph& graph, const NamedTensors& fed,
                                                      absl::Span<const ValueId> outputs,
                                                      const ReferenceOptions& options = {});

// One node on the given operands; what is left out has no tensor, on either side. It may refuse.
std::vector<Tensor> EvaluateNode(const Vocabulary& vocabulary, const Node& node,
                                 absl::Span<const Tensor> operands,
                                 const ops::RunControl& control = {});

}  // namespace flatgrad::runtime
