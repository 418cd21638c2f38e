// An executable, with the inputs for which it is right. Internal.
#pragma once

#include <memory>
#include <vector>

#include "graph/graph.h"
#include "runtime/compile/backend.h"

namespace flatgrad::runtime {

// It never changes, and any number of runs share it.
struct Plan {
  std::shared_ptr<const Graph> graph;  // Names the origins.
  const Backend* backend;
  std::unique_ptr<const Executable> executable;

  ops::Types input_types;
  ops::Types output_types;  // The caller's, then one for each of `result_guards`.

  // Values that decided a shape. The plan holds only while they are as they were.
  std::vector<std::pair<int, Tensor>> input_guards;
  std::vector<Tensor> result_guards;
};

// A primitive that writes a guarded value may throw this, to end the run as soon as that has
// changed.
struct GuardChanged {
  const std::byte* value;
};

// Runs a plan again and again, and checks its guards. One thread at a time.
class PlanRun {
 public:
  explicit PlanRun(const Plan& plan);  // Allocates the arena. The plan must outlive this.

  // The inputs have the plan's types, and outputs that have theirs are reused, so a warm run
  // allocates nothing. False means that a value which decided a shape has changed, and the outputs
  // mean nothing. A refusal names its node.
  bool Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
           const ops::RunControl& control = {});
  // The same on memory of the plan's types.
  bool Run(ops::Buffers buffers, const ops::RunControl& control);

  // After a run that gave false: the plan's result guards, up to the true value of one that
  // changed.
  std::vector<Tensor> GuardsSeen() const;

  // Times the steps of runs for about `seconds`.
  Profile Measure(absl::Span<const Tensor> inputs, double seconds) &&;

 private:
  const Plan& plan_;
  std::unique_ptr<Execution> execution_;
  Workspace workspace_;
  int64_t untouched_bytes_;  // Of the arena, before the first run.
  std::vector<const std::byte*> inputs_;
  std::vector<std::byte*> outputs_;  // The caller's, then the guarded ones.
  std::vector<Tensor> guarded_;      // The values of the plan's result guards.
  size_t changed_guard_ = 0;
};

}  // namespace flatgrad::runtime
