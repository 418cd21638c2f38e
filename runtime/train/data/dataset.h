// Samples to train or validate on. Internal; bad data is refused (refusal.h).
#pragma once

#include <vector>

#include "runtime/train/data/samples.h"
#include "runtime/transform/batches/sample_source.h"
#include "runtime/transform/values/evaluator.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

// Samples by input name, any of which can be read at any time. A scalar is the same for all
// samples, and so is an array with no batch axis (whole_inputs.h). Data that has only those counts
// as one sample. Copies share the elements, and it may be read from many threads.
class Dataset final : public SampleSource {
 public:
  // Takes the arrays for the inputs that `values` need, and checks the shape of a sample. An array
  // that only has to widen stays narrow, for the plan to cast. Others convert now if they are
  // in memory, and else batch by batch. They are given as the graph declares them, and its batches
  // are those for SamplesFirst(graph). `evaluator` runs the trials that tell which arrays are
  // whole.
  Dataset(const Graph& graph, absl::Span<const ValueId> values, const NamedTensors& arrays,
          Warnings* warnings, const Evaluator& evaluator);
  static Dataset Of(const Graph& graph, absl::Span<const ValueId> values,
                    const NamedSamples& arrays, Warnings* warnings, const Evaluator& evaluator);

  int64_t size() const override { return size_; }
  const NamedTensors& first_sample() const override { return first_sample_; }
  const NamedTensors& whole() const override { return whole_; }
  NamedTensors Take(IntSpan samples) const override;
  const NamedSamples& samples() const { return samples_; }

  bool is_one_batch() const { return is_one_batch_; }  // No array has samples.

  // Puts samples that are padded to the same length together, and otherwise keeps their order.
  // Returns false, and does nothing, if all samples have one shape.
  bool SortByLength(absl::Span<int64_t> samples) const;

  // All samples, in batches that each have one length and suit inference, the longest first. Empty
  // if all samples have one shape.
  std::vector<Ints> BatchesByLength() const;

  // Other arrays of the same names, with their samples first.
  Dataset With(const NamedTensors& arrays) const;
  // A view of the given samples, at least one, such as either side of a validation split.
  Dataset Subset(IntSpan samples) const;
  // A view of only the arrays that `value` depends on, which must be at least one.
  Dataset For(const Graph& graph, ValueId value) const;

 private:
  Dataset(NamedSamples samples, NamedTensors whole);
  const Samples* FindRagged() const;  // Null if there is none.

  NamedSamples samples_;
  NamedTensors whole_;
  NamedTensors first_sample_;
  bool is_one_batch_ = false;
  int64_t size_ = -1;
};

}  // namespace flatgrad::runtime
