// Writes the lines that all trials share as ONNX nodes. Internal.
#pragma once

#include "io/exports/nodes/builder.h"
#include "io/exports/traces/trials.h"

namespace flatgrad::exporting {

// Fills `builder`, with the graph's names for its leaves and for `outputs`. It may throw
// SizeIsBound, and refuses (refusal.h) a line that ONNX cannot hold.
void WriteLines(const Trials& trials, absl::Span<const ValueId> outputs, Builder& builder);

}  // namespace flatgrad::exporting
