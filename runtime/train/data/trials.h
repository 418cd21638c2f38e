// The one evaluator for all of a job's trials, such as those that tell a shape or measure a rate.
// Internal.
#pragma once

#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

// It keeps to the job's bound on loops. The limit on memory is for trials of a step's own size,
// which ask for it with SessionEvaluator::Within.
inline SessionEvaluator TrialsFor(const TrainOptions& options) {
  return SessionEvaluator(0, {.max_iterations = options.max_iterations});
}

}  // namespace flatgrad::runtime
