// The loss of a batch that runs in parts, on one process or several. Internal.
#pragma once

#include <vector>

#include "flatgrad/runtime/train/dataset.h"

namespace flatgrad::runtime {

// The batch's loss is the sum of its parts' totals over that of their counts.
struct PartLoss {
  ValueId total;
  ValueId count;
  bool summed = false;  // Then it is not divided.
};

// Finds how `losses` add up: as a mean over labels that count, over a mask or over the samples, or
// as a sum. A trial on five samples decides, and warns if nothing fits. `samples` is an input that
// holds a part's size, as a float64 scalar.
PartLoss AppendPartLoss(Graph& graph, absl::Span<const ValueId> losses, ValueId samples,
                        absl::Span<const ValueId> weights, const Dataset& data, Warnings* warnings);

}  // namespace flatgrad::runtime
