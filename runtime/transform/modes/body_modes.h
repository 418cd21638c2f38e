// Training mode inside branches and loops. Internal.
#pragma once

#include <optional>

#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// Gives each `if`, `while` and `scan` that `losses` need copies of its functions in which dropout
// and batch norm train, and random nodes without a key draw anew for each call and iteration from
// the int64 scalar `key`. `asked` is TrainOptions::training_mode. Warns of the nodes that it cannot
// reach.
void SetTrainingInBodies(Graph& graph, absl::Span<const ValueId> losses, ValueId key,
                         std::optional<bool> asked, Warnings* warnings);

}  // namespace flatgrad::runtime
