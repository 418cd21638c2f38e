// Saves any graph as ONNX. The nodes come from the ops' own expansions, so an op needs no rule
// here. Internal; what ONNX cannot hold is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/files/output_file.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad {

// The file has the graph's outputs, and those of its losses that need no further input. Stored
// tensors keep their names and roles, and free sizes stay free.
//
// `example` may have arrays for inputs. They give the types that the graph does not declare, and
// the sizes that cannot stay free. Returns a warning for each of those. `evaluator` runs the graph
// and the file on a few small inputs.
std::vector<std::string> ExportOnnx(const Graph& graph, const NamedTensors& example,
                                    const runtime::Evaluator& evaluator, const std::string& path,
                                    const WriteOptions& options = {});

// Refuses now what that would refuse for the graph, with no example.
void RequireExportable(const Graph& graph, const runtime::Evaluator& evaluator);

}  // namespace flatgrad
