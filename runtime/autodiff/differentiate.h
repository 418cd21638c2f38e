// Reverse-mode differentiation of a graph, by structure alone: it needs no shapes or dtypes, and
// the result is an ordinary graph that can be saved, inspected and differentiated again. Internal.
#pragma once

#include <string>
#include <vector>

#include "flatgrad/graph/graph.h"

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

// One seed of ones for each loss.
std::vector<Seed> SeedsFor(absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
