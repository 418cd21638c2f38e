// What a graph that trains is fed beside a part's samples. Internal.
#pragma once

#include "graph/graph.h"
#include "runtime/transform/modes/modes.h"

namespace flatgrad::runtime {

struct PartInputs {
  static PartInputs AppendTo(Graph& graph);

  // Each input, with zeros of its type.
  std::vector<std::pair<ValueId, Tensor>> Zeros() const;
  // For a trial: `count` of a batch's samples, which it shares, and these inputs.
  NamedTensors Feed(const Graph& graph, NamedTensors batch, int64_t first, int64_t count) const;

  ValueId samples = kNoValue;  // A float64 scalar: how many the part has, without any padding.
  ValueId share = kNoValue;    // The same over the number in the whole batch.
  RandomKeys keys;
};

}  // namespace flatgrad::runtime
