// Writes trained weights back into the TFLite model that they came from.
#pragma once

#include <string>

#include "io/files/output_file.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad {

// Refuses (see refusal.h) what WriteTfliteWeights would, and writes nothing.
void RequireTfliteWritable(const Graph& graph, const runtime::Evaluator& evaluator);

// Writes the model that `trained` was read from, with the graph's present weights and classes.
// Operators, inputs and outputs stay. A tensor that has not changed keeps its bytes, and one that
// was quantised is rounded as the graph rounds it. Shapes that follow from a new head are
// corrected.
void WriteTfliteWeights(const Graph& trained, const runtime::Evaluator& evaluator,
                        const std::string& path, const WriteOptions& options = {});

}  // namespace flatgrad
