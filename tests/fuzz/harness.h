// What the fuzz targets share (see docs/testing.md). A refusal is an answer, and anything else that
// ends a run is a finding.
//
// Linking this also bounds each run. A plan that would take long, a large allocation and a long
// loop are all refused, since a file may honestly ask for them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/os.h"
#include "graph/graph.h"

namespace flatgrad::testing {

// A copy on the heap that starts aligned, as a file that was read does, and ends with its last
// byte.
SharedBytes FileOf(const uint8_t* data, size_t size);

// Any other status is a finding.
void RequireOk(const absl::Status& status);

// Runs `work` on one thread and ignores its refusal, unless that reports a broken invariant.
void Attempt(absl::FunctionRef<void()> work);

// Lists the graph and its signature, takes its weights out and puts them back, saves it and reads
// it again, runs it on its default or made-up inputs, and runs its gradients. Some graphs also go
// through the debugger.
void Exercise(const Graph& graph);

// Reads every element, lists the arrays, and saves them in each format.
void Exercise(const NamedTensors& arrays);

}  // namespace flatgrad::testing
