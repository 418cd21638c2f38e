// A whole training run. It works in the caller's oneTBB arena, prints nothing and installs no
// signal handler. The weights have the same bits for any number of threads, and however often the
// run is resumed.
#pragma once

#include "absl/status/statusor.h"
#include "flatgrad/runtime/train/options.h"

namespace flatgrad {

// The arrays feed the inputs of their names, with samples along the first axis. `validation` may be
// empty.
absl::StatusOr<TrainResult> Train(Graph graph, const NamedTensors& data,
                                  const NamedTensors& validation, const TrainOptions& options);

namespace runtime {

class Dataset;

// The same from any source of samples. `validation` may be null. Internal.
absl::StatusOr<TrainResult> Train(Graph graph, const Dataset& data, const Dataset* validation,
                                  const TrainOptions& options);

}  // namespace runtime
}  // namespace flatgrad
