// Requests for many gradients in one plan: one for each element of a result, one for each sample,
// or both. Internal; a bad request is refused (refusal.h).
#pragma once

#include "runtime/execute/sessions/request.h"
#include "runtime/transform/modes/modes.h"

namespace flatgrad::runtime {

// What is differentiated for each `wrt`, and the axes of the result.
enum class Derivative : uint8_t {
  kGradient,  // The sum of the ends: [wrt...]
  kJacobian,  // Each end: [end..., wrt...]
  kHessian,   // Each gradient of that sum: [its wrt..., wrt...]
};

struct ManyGradients {
  Derivative derivative;
  absl::Span<const ValueId> ends;
  absl::Span<const ValueId> wrt;
  // A Jacobian is found column by column, which is less work if the ends have the more elements.
  bool by_columns = false;
  // If there are any of these inputs, each of their samples runs as a batch of its own. Results and
  // losses then have the samples on a new first axis, and lose the axes of that batch.
  absl::Span<const ValueId> sampled;
  std::optional<RandomKeys> keys;  // Each sample gets its own `placed` and `part`.
  int64_t memory_limit = 0;
};

// A result has the name of its `wrt`. Where that would not tell it from others, as for a second
// output or between two values of a Hessian, it is "ROWS,WRT".
Request RequestManyGradients(Graph graph, const ManyGradients& asked,
                             const DerivativeOptions& options, Warnings* warnings);

}  // namespace flatgrad::runtime
