// The common layers that ONNX has as they are. No op needs to be among them, but one node reads
// better and runs faster than its pieces, and holds for sizes that its pieces would fix. Internal.
#pragma once

#include "graph/graph.h"

namespace flatgrad::exporting {

// Makes those ops of the graph expand to one OnnxCall (trace.h), where their operands and
// attributes allow it. The graph can then only be traced.
void KeepLayersWhole(Graph& graph);

}  // namespace flatgrad::exporting
