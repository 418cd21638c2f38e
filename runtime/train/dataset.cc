#include "flatgrad/runtime/train/dataset.h"

#include <cstring>
#include <numeric>

#include "flatgrad/graph/random.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad::runtime {
namespace {

Tensor ConformSamples(const Graph& graph, Leaf leaf, const Tensor& array, Warnings* warnings) {
  if (leaf.shape && !leaf.shape->empty()) leaf.shape->front() = kAnySize;
  if (leaf.dtype && AlwaysFits(array.dtype(), *leaf.dtype)) {
    CheckDeclaredShape(graph, leaf, array.type(), warnings);
    return array;
  }
  return Conform(graph, leaf, array, warnings);
}

}  // namespace

int64_t FixedBatchOf(const Graph& graph, absl::Span<const Leaf* const> inputs,
                     const NamedTensors& arrays) {
  const Leaf* fixed = nullptr;
  for (const Leaf* leaf : inputs) {
    if (!leaf->shape || leaf->shape->empty() || leaf->shape->front() == kAnySize ||
        !arrays.contains(graph.NameOf(leaf->value))) {
      continue;
    }
    if (fixed == nullptr) fixed = leaf;
    Require(leaf->shape->front() > 0, "input ", Quoted(graph.NameOf(leaf->value)), " is ",
            DeclaredType(*leaf), ", which has no room for a sample on its first axis.");
    Require(leaf->shape->front() == fixed->shape->front(), "input ",
            Quoted(graph.NameOf(fixed->value)), " is ", DeclaredType(*fixed), " and input ",
            Quoted(graph.NameOf(leaf->value)), " is ", DeclaredType(*leaf),
            ", but training needs the samples on the first axis of each.");
  }
  return fixed == nullptr ? kAnySize : fixed->shape->front();
}

Dataset::Dataset(const Graph& graph, absl::Span<const ValueId> values, const NamedTensors& arrays,
                 Warnings* warnings) {
  const std::vector<const Leaf*> inputs = NeededInputs(graph, values);
  RequireFed(graph, inputs, arrays);
  std::string first;
  for (const Leaf* leaf : inputs) {
    const auto found = arrays.find(graph.NameOf(leaf->value));
    if (found == arrays.end()) continue;
    const auto& [name, array] = *found;
    arrays_[name] = ConformSamples(graph, *leaf, array, warnings);
    if (array.rank() == 0) continue;
    if (size_ < 0) std::tie(first, size_) = std::pair(name, array.shape()[0]);
    Require(array.shape()[0] == size_, Quoted(first), " has ", size_, " samples, but ",
            Quoted(name), " has ", array.shape()[0], ". Samples lie along the first axis.");
  }
  Require(size_ >= 0, "the loss depends on no array of samples.");
  Require(size_ > 0, Quoted(first), " holds no samples.");
}

NamedTensors Dataset::Take(IntSpan samples) const {
  NamedTensors taken = arrays_;
  for (auto& [name, array] : taken) {
    if (array.rank() == 0) continue;
    TensorType type = array.type();
    type.shape[0] = std::ssize(samples);
    Tensor batch = Tensor::Uninitialized(type);
    array = GatherSamples(array, samples, batch);
  }
  return taken;
}

NamedTensors Dataset::Spread(int64_t count) const {
  std::vector<int64_t> samples(count);
  const int64_t stride = std::max<int64_t>(size_ / count, 1);
  for (int64_t index = 0; index < count; ++index) samples[index] = index * stride % size_;
  return Take(samples);
}

Tensor GatherSamples(const Tensor& array, IntSpan samples, Tensor& batch) {
  const int64_t bytes = array.bytes() / array.shape()[0];
  std::byte* row = batch.mutable_data();
  for (const int64_t sample : samples) {
    std::memcpy(row, array.data() + sample * bytes, bytes);
    row += bytes;
  }
  return batch.Rows(0, std::ssize(samples));
}

// Fisher and Yates's shuffle. The remainder's bias is below size / 2^64.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order) {
  const uint64_t key = RandomBits(RandomKey(seed, "shuffle"), epoch);
  std::iota(order.begin(), order.end(), 0);
  for (size_t count = order.size(); count > 1; --count) {
    std::swap(order[count - 1], order[RandomBits(key, count) % count]);
  }
}

}  // namespace flatgrad::runtime
