// Decides whether an output that gets a cross-entropy holds probabilities or logits. Internal; a
// failed trial is refused (refusal.h).
#pragma once

#include "graph/ports.h"
#include "runtime/transform/heads/scores.h"

namespace flatgrad::runtime {

// What the user or the file has stated comes first, and then the output's last activation. An
// output with neither is probabilities if it sums to 1 on the example, and otherwise logits.
// `meaning` and the graph's signature get the answer, and `scores` the axis along which it sums
// to 1.
void SettleKind(Graph& graph, ValueId output, const std::string& loss, const Example& example,
                const Evaluator& evaluator, Scores& scores, OutputMeaning& meaning);

}  // namespace flatgrad::runtime
