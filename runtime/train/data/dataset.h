// Samples to train or validate on. Internal; bad data is refused (refusal.h).
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "runtime/transform/batches/sample_source.h"
#include "runtime/transform/values/evaluator.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad {
struct TrainOptions;
}

namespace flatgrad::runtime {

// The type of `count` samples of an array of `type`.
TensorType BatchType(TensorType type, int64_t count);

// An array with one sample for each index of its first axis, wherever its elements lie: in memory,
// in shards, or in pictures that are yet to be decoded. It may be read from many threads.
class Samples {
 public:
  explicit Samples(TensorType type) : type_(std::move(type)) {}
  virtual ~Samples() = default;

  const TensorType& type() const { return type_; }
  // That of a batch of these. Texts are padded to a length that suits the batch, where type() has
  // the longest.
  virtual TensorType TypeOf(IntSpan samples) const { return BatchType(type_, std::ssize(samples)); }
  virtual bool is_ragged() const { return false; }  // Whether that length varies.
  // Writes the given samples to `rows`, one after the other. A scalar writes its one element.
  virtual void Read(IntSpan samples, std::byte* rows) const = 0;
  // Whether reading is a plain copy, too quick to be worth another thread.
  virtual bool in_memory() const { return false; }
  // Whether it is several arrays, one after the other.
  virtual bool is_joined() const { return false; }

  Tensor Take(IntSpan samples) const;
  // All samples, or the first `most`.
  Tensor All(int64_t most = kMaxElements) const {
    return Take(Iota(type_.shape.empty() ? 0 : std::min(type_.shape[0], most)));
  }

 private:
  TensorType type_;
};

using NamedSamples = std::map<std::string, std::shared_ptr<const Samples>, std::less<>>;

// Shares the array's elements.
std::shared_ptr<const Samples> SamplesOf(Tensor array);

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

// Fills `order` with a permutation that depends on the seed, the epoch and its size alone.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order);

// Rearranges a shuffled `order` so that each run of `batch` samples has little padding, and the
// runs come in a seeded order.
void GroupByLength(const Dataset& data, int64_t batch, uint64_t seed, int64_t epoch,
                   absl::Span<int64_t> order);

// Which samples a run holds out, to validate on.
struct ValidationSplit {
  static ValidationSplit Of(const TrainOptions& options);

  // For each of `count` samples, whether it is held out: a seeded choice, or without shuffling the
  // last ones. Refuses to hold out all.
  std::vector<bool> HeldOut(int64_t count) const;

  double part = 0;
  bool shuffle = true;
  uint64_t seed = 0;
};

}  // namespace flatgrad::runtime
