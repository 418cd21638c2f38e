// Integrated gradients: the integral of a score's gradient along the line from a baseline.
//
// The score is known at each point too, so the trapezoid rule's error is known for each interval,
// and new points go where it is largest. Internal; it may refuse (refusal.h).
#pragma once

#include "runtime/explain/options.h"
#include "runtime/explain/probe.h"

namespace flatgrad::explaining {

// What is known of one sample beside its weights.
struct Outcome {
  int64_t target = 0;
  double score = 0;
  double baseline_score = 0;
  int64_t steps = 0;
  bool adds_up = true;  // Or else it ran out of steps, or the score jumps.
};

// `ends` is the batch's own run, which chose the classes. Up to `width` items run at once, and a
// score is exact to `epsilon` of its size. Returns the weights, with a row for each sample.
Tensor Integrate(const Probe& probe, const Batch& batch, const Probed& ends, int64_t width,
                 double epsilon, const ExplainOptions& options, absl::Span<Outcome> outcomes);

}  // namespace flatgrad::explaining
