// A whole training run. It works in the caller's oneTBB arena, prints nothing and installs no
// signal handler. The weights have the same bits for any number of threads, and however often the
// run is resumed. Internal.
#pragma once

#include "absl/status/statusor.h"
#include "runtime/train/data/batches.h"
#include "runtime/train/options.h"

namespace flatgrad::runtime {

class Records;

// `validation` may be nothing. Each option must be in the range that the table of options gives it.
absl::StatusOr<TrainOutcome> Train(Graph graph, RunData data, RunData validation,
                                   const TrainOptions& options, Records& records);

}  // namespace flatgrad::runtime
