// The reference evaluator: one node, unfused, unsimplified and serial, from its op's plain
// definition. It is the oracle for the compiler and for fused kernels, in the debugger and the
// tests. Internal.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::runtime {

class Vocabulary;

// One node on the given operands; what is left out has no tensor, on either side. It may refuse.
std::vector<Tensor> EvaluateNode(const Vocabulary& vocabulary, const Node& node,
                                 absl::Span<const Tensor> operands,
                                 const ops::RunControl& control = {});

}  // namespace flatgrad::runtime
