// Finds attention, rotary embeddings, norms, GELU and softmax in the pieces that exporters write,
// so that each gets its fused kernel and partner. It also moves a fixed batch norm onto the weights
// of its convolution. It comes before differentiation, which would read the pieces. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

// Stabilises the graph (stabilise.h), and replaces the last node of each pattern, in its functions
// too, by one whose op joins the graph's custom ops, so the graph can run and be differentiated,
// but no longer saved. Shapes and dtypes are judged when a plan is made: where they do not suit the
// fused op, the pieces run as they were written.
//
// No pattern hides a value among `results`, the graph's outputs or `wrt`.
void Recognise(Graph& graph, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt = {});

}  // namespace flatgrad::runtime
