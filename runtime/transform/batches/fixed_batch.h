// Lets a model that was exported for one batch size take any. Internal.
//
// Exporters bake the size into constants, in ways that no rule can undo in general. So a changed
// graph is used only after it has matched the original on real samples. Otherwise the original runs
// on slices of its own size, and the last slice's padding is kept out of the loss and of the batch
// norms' statistics.
#pragma once

#include <optional>
#include <vector>

#include "runtime/transform/batches/part_inputs.h"
#include "runtime/transform/batches/pooled_loss.h"
#include "runtime/transform/batches/sample_source.h"
#include "runtime/transform/values/evaluator.h"

namespace flatgrad::runtime {

class FixedBatch {
 public:
  // Tries `loss`'s graph on `batch` samples, to find where each value has them. `norms` are outputs
  // of the batch norms that will train, and `scores` are predictions, each of which may be
  // kNoValue. The arguments must outlive this.
  FixedBatch(PooledLoss& loss, const PartInputs& inputs, absl::Span<const ValueId> norms,
             absl::Span<const ValueId> scores, const SampleSource& data, const Evaluator& evaluator,
             int64_t batch);

  // Whether each term of the loss belongs to one sample, and depends on no other.
  bool splits() const { return splits_; }

  int64_t OuterOfScores(size_t index) const;  // See Laid.

  // Frees the first axis of the graph's reshapes, if the pools and their gradients on twice the
  // samples are then the sums of what the model gave on each half. Returns whether it did.
  bool Free(absl::Span<const ValueId> trained);

  // Makes the pools those of a slice's real samples. A loss that does not split becomes a mean of
  // the slices' losses, and so its slices must be filled with other samples.
  void MaskPadding();

  // In a graph that has grown from the loss's, gives each batch norm only a slice's real samples.
  // Returns whether it could for all of them.
  bool HidePaddingFromNorms(Graph& training) const;

 private:
  // A value whose elements, as [outer, batch, rest], have one sample for each index in the middle.
  struct Laid {
    ValueId value = kNoValue;
    Shape shape;
    std::optional<int64_t> outer;  // Unset if they do not.
  };

  void FindLayouts();
  Graph WithFreeReshapes(absl::Span<const ValueId> ends, const NamedTensors& example) const;
  ValueId BatchSize() const;
  ValueId Masked(ValueId value, int64_t outer) const;
  ValueId WithoutPadding(Pool& pool, const Laid& terms) const;
  ValueId Rescaled(ValueId value, ValueId times, ValueId over) const;

  PooledLoss& loss_;
  Graph& graph_;
  const PartInputs& inputs_;
  const std::vector<ValueId> norms_;
  const SampleSource& data_;
  const Evaluator& evaluator_;
  const int64_t batch_;
  std::vector<Laid> laid_;  // What each pool reduces, any scores, and what each batch norm reads.
  bool splits_ = false;
};

}  // namespace flatgrad::runtime
