// The means and variances that batch norms track, also inside branches and loops. Internal; the
// graph's functions must not recurse.
#pragma once

#include <vector>
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {

struct BatchNormUse {
  const Node* node;
  bool is_inner;                    // It lies in a function.
  bool repeats;                     // It lies in a loop.
  std::vector<ValueId> statistics;  // Leaves of the graph. None unless it has both stored there.
};

// The batch norms that `losses` need, but for those in a function with a partner of its own.
std::vector<BatchNormUse> FindNorms(const Graph& graph, absl::Span<const ValueId> losses);

// Makes those that are in training mode track their statistics, and returns the updates. A layer
// that runs several times tracks each batch in turn, so a branch or loop carries the statistics.
std::vector<Update> TrackStatistics(Graph& graph, absl::Span<const ValueId> losses);

}  // namespace flatgrad::runtime
