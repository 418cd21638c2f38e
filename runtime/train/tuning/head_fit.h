// Fits a model's last layer alone, on features that the layers before it give once. Internal; a
// failed run is refused (refusal.h).
#pragma once

#include "runtime/train/data/dataset.h"
#include "runtime/train/options.h"
#include "runtime/transform/training/forward_pass.h"

namespace flatgrad::runtime {

// The fitted weights, by name. Empty unless the loss follows from one product or convolution whose
// weights train, and whose input has a row for each sample. `data` is in random order, and only its
// start is read if it is long. The model runs on `chunk` samples at a time. The predictions are to
// be of about the size `scale`.
NamedTensors FitHead(const ForwardPass& pass, const Dataset& data, int64_t chunk, double scale,
                     const TrainOptions& options);

// Feeds the pass `count` samples from `first` on, going round if there are too few.
NamedTensors ChunkOf(const ForwardPass& pass, const Dataset& data, int64_t first, int64_t count);

}  // namespace flatgrad::runtime
