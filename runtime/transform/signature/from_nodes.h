// Reads from a graph's nodes what its inputs, outputs and loss mean. It runs nothing, refuses no
// graph, and takes time in proportion to the graph. What a file or the user has stated stays.
#pragma once

#include <string>

#include "graph/graph.h"
#include "graph/ports.h"

namespace flatgrad {

// Renews all that the signature's ports hold from the nodes, and drops the entries of values that
// the graph lacks.
void DescribeFromNodes(Graph& graph);

// Adds the user's word on where inputs have their samples, and renews what follows from it. Each
// text is "INPUT=AXIS", or "AXIS" for the first input and for those whose declared shapes start as
// that one's does. AXIS may be "none", which without a name is for all inputs. Unlike the rest, it
// refuses (refusal.h) a bad one.
void StateBatchAxes(Graph& graph, absl::Span<const std::string> texts);

// The signature's entry for any value, completed from the nodes. An output has just this.
OutputMeaning MeaningOf(const Graph& graph, ValueId value);

// Adds the reductions that `losses` are made of, given the inputs that hold samples. A loss that
// has a value for each sample gets none, nor does one that a function or a custom op reduces.
void DescribeLoss(Graph& graph, absl::Span<const ValueId> losses,
                  absl::Span<const ValueId> sampled_inputs);

}  // namespace flatgrad
