// The user's word on where inputs have their samples. A bad one is refused (refusal.h).
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad {

// Each text is "INPUT=AXIS", or "AXIS" for the first input and for those whose declared shapes
// start as that one's does.
void StateBatchAxes(Graph& graph, absl::Span<const std::string> texts);

}  // namespace flatgrad
