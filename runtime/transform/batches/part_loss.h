// The loss of a batch that runs in parts, on one process or several. Internal.
//
// A part gives its share of f(p), for the loss f and the whole batch's pools p. Where f is affine
// in a pool, the part's own pool, scaled up to a whole batch, stands in for it. Any other pool, and
// the divisor of a weighted mean, is first summed over all parts, in a pass with no gradients.
#pragma once

#include "runtime/transform/batches/part_inputs.h"
#include "runtime/transform/batches/pooled_loss.h"
#include "runtime/transform/batches/sample_source.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

struct PartLoss {
  // A float64 scalar. It sums over the parts to the batch's loss, and so do its gradients.
  ValueId loss = kNoValue;
  // If the first pass is needed, two float64 vectors: what a part adds, and an input for the sum.
  ValueId own_totals = kNoValue;
  ValueId totals = kNoValue;
  int64_t total_count = 0;
  std::vector<ValueId> terms;  // Like `loss`, for each of several losses.
};

// Whether the pools add up over parts as the signature says, by a trial on five samples. They do
// not if the model lets its samples see each other. A pool that the signature does not know becomes
// a mean or a sum, whichever fits.
bool PoolsAddUp(PooledLoss& loss, const PartInputs& inputs, absl::Span<const ValueId> weights,
                const SampleSource& data, const Evaluator& evaluator);

// The sum of each of `losses` times a part's share of the batch, unless there is only one.
std::vector<ValueId> AppendShares(Graph& graph, absl::Span<const ValueId> losses, ValueId share);

// Every pool must have a reduction. `example` feeds the graph.
PartLoss AppendPartLoss(PooledLoss loss, const PartInputs& inputs, const NamedTensors& example,
                        const Evaluator& evaluator);

}  // namespace flatgrad::runtime
