// One array of samples, which need not lie in memory. Internal; bad data is refused (refusal.h).
#pragma once

#include <map>
#include <memory>
#include <string>

#include "graph/tensor.h"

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

// A view of the samples at the `chosen` places.
std::shared_ptr<const Samples> ChosenFrom(std::shared_ptr<const Samples> all, IntSpan chosen);

// The samples in another dtype. Reading refuses a value that would change, and calls them `what`.
std::shared_ptr<const Samples> ConvertedTo(DType dtype, std::shared_ptr<const Samples> stored,
                                           std::string what);

}  // namespace flatgrad::runtime
