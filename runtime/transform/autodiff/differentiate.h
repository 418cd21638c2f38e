// Reverse-mode differentiation of a graph, by structure alone: it needs no shapes or dtypes, and
// the result is an ordinary graph that can be saved, inspected and differentiated again. Internal.
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"

namespace flatgrad::ops {
struct OpUse;
}

namespace flatgrad::runtime {

// A value whose gradient is given.
struct Seed {
  ValueId value;
  ValueId upstream = kNoValue;  // Without one it is all ones: the value is a loss, and is summed.
};

// Appends one `foo_bp` node for each `foo` between `wrt` and the seeds, and returns the gradient of
// each `wrt`, named NAME.grad unless that is taken. A partner node has its forward node's name.
//
// A value that the seeds do not depend on gets zeros. So does one whose every path crosses an op
// without a gradient; that adds to `warnings`, or is refused if no `wrt` has a gradient at all.
std::vector<ValueId> AppendGradients(Graph& graph, absl::Span<const Seed> seeds,
                                     absl::Span<const ValueId> wrt,
                                     std::vector<std::string>* warnings = nullptr);

// A value, and the direction in which it moves, of its own shape.
struct Tangent {
  ValueId value;
  ValueId direction;
};

// Of a list of seeds or of tangents.
std::vector<ValueId> ValuesOf(const auto& list) {
  std::vector<ValueId> values;
  for (const auto& each : list) values.push_back(each.value);
  return values;
}

// Appends Jacobian-vector products: how each output moves with the tangents, named NAME.jvp.
std::vector<ValueId> AppendJvp(Graph& graph, absl::Span<const ValueId> outputs,
                               absl::Span<const Tangent> tangents,
                               std::vector<std::string>* warnings = nullptr);

// Appends Hessian-vector products: how the gradient of each tangent's value moves with all the
// tangents, named NAME.hvp.
std::vector<ValueId> AppendHvp(Graph& graph, absl::Span<const Seed> seeds,
                               absl::Span<const Tangent> tangents,
                               std::vector<std::string>* warnings = nullptr);

// Whether a gradient can flow from the outputs of a node to one of its inputs.
bool Carries(ops::OpUse use, size_t input);

// One seed of ones for each loss.
std::vector<Seed> SeedsFor(absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
