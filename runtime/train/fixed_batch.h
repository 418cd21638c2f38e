// Lets a model that was exported for one batch size take any. Internal.
//
// Exporters bake the size into constants, in ways that no rule can undo in general. So a changed
// graph is used only after it has matched the original on real samples. Otherwise the original runs
// on slices of its own size, with the last slice's padding masked out of the loss.
#pragma once

#include <optional>
#include <vector>

#include "flatgrad/runtime/train/dataset.h"

namespace flatgrad::runtime {

// A loss before its reduction.
struct LossTerms {
  ValueId terms = kNoValue;    // Those of the first sample, then those of the second, ...
  ValueId counted = kNoValue;  // Of the same shape: 1 where a term counts in the mean, else 0.
  bool summed = false;         // The loss is their sum, and not their mean.
};

// Appends the terms of `losses`, if that is one mean or sum, and a trial on `batch` samples shows
// that a sample's terms move with it and depend on no other.
std::optional<LossTerms> AppendLossTerms(Graph& graph, absl::Span<const ValueId> losses,
                                         const Dataset& data, int64_t batch);

// Frees the first axis of the graph's reshapes, if the graph then gives the same terms and the same
// gradients on twice `batch` samples as it gave on each half. Returns whether it did.
bool FreeBatch(Graph& graph, const LossTerms& loss, absl::Span<const ValueId> trained,
               const Dataset& data, int64_t batch);

// What one slice adds to the loss of a batch, which is the sum of `total` over that of `count`.
struct SliceLoss {
  ValueId mask;  // An input, float32[batch,1]: 1 for a sample and 0 for padding.
  ValueId total;
  ValueId count;
};

// Without `terms` padding cannot be masked, and only lowers the weight of its slice.
SliceLoss AppendSliceLoss(Graph& graph, absl::Span<const ValueId> losses,
                          const std::optional<LossTerms>& terms, int64_t batch);

}  // namespace flatgrad::runtime
