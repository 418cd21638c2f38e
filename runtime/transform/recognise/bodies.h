// Carries what is known of a graph's values into the functions, branches and loops that it runs.
// Internal.
#pragma once

#include "runtime/transform/recognise/match.h"

namespace flatgrad::runtime {

// Visits the model, and then each of its functions, once and after all of its callers.
// `visit` may replace nodes that call nothing.
void ForEachBody(Graph& model, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
                 absl::FunctionRef<void(Graph&, const Facts&)> visit);

}  // namespace flatgrad::runtime
