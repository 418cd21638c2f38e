// Samples to train or validate on, and batches of them. Internal; bad data is refused (refusal.h).
#pragma once

#include <vector>

#include "flatgrad/runtime/feed.h"

namespace flatgrad::runtime {

// The size that `inputs` declare for their first axis, or kAnySize. Those that `arrays` does not
// feed, or feeds with a scalar, do not count.
int64_t FixedBatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays);

// Arrays by input name, with one sample for each index of the first axis. A scalar is the same for
// all samples. It shares the arrays' elements, and may be read from many threads.
class Dataset {
 public:
  // Takes the arrays for the inputs that `values` need, and checks the shape of a sample. An array
  // that only has to widen stays narrow, for the plan to cast batch by batch; others convert now.
  Dataset(const Graph& graph, absl::Span<const ValueId> values, const NamedTensors& arrays,
          Warnings* warnings = nullptr);

  int64_t size() const { return size_; }
  const NamedTensors& arrays() const { return arrays_; }

  // The given samples of every array.
  NamedTensors Take(IntSpan samples) const;
  // `count` samples from all over the data, repeating only if there are too few.
  NamedTensors Spread(int64_t count) const;

 private:
  NamedTensors arrays_;
  int64_t size_ = -1;
};

// Copies the given samples of `array` to the first rows of `batch`, and returns those rows.
Tensor GatherSamples(const Tensor& array, IntSpan samples, Tensor& batch);

// Fills `order` with a permutation that depends on the seed, the epoch and its size alone.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order);

}  // namespace flatgrad::runtime
