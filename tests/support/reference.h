// The reference evaluator on a whole graph, node by node.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "runtime/execute/sessions/reference.h"

namespace flatgrad::runtime {

struct ReferenceOptions {
  bool float64 = false;  // Widens every float that is fed or stored.
  ops::RunControl control;
};

// The values of `outputs`. What is in `fed` replaces the leaf of that name, unchecked.
absl::StatusOr<std::vector<Tensor>> EvaluateReference(const Graph& graph, const NamedTensors& fed,
                                                      absl::Span<const ValueId> outputs,
                                                      const ReferenceOptions& options = {});

}  // namespace flatgrad::runtime
