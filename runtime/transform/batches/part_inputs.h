// What the trainer feeds a graph beside a part's samples. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::runtime {

struct RandomKeys {
  ValueId step;    // An int64 scalar, for nodes that do not depend on the samples.
  ValueId placed;  // int64[3]: that key, and a part's first sample and size (see random_uniform).
  ValueId part;    // A scalar that differs between parts, for other readers of the graph's key.
};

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
