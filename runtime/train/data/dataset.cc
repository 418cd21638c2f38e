#include "runtime/train/data/dataset.h"

#include "base/refusal.h"
#include "graph/signature.h"
#include "runtime/train/data/token_inputs.h"
#include "runtime/train/data/whole_inputs.h"
#include "runtime/transform/batches/samples_first.h"

namespace flatgrad::runtime {
namespace {

// An array that only has to widen stays as it is, since the plan casts it.
std::shared_ptr<const Samples> InDeclaredDType(const Leaf& leaf, const std::string& name,
                                               std::shared_ptr<const Samples> array) {
  const TensorType& type = array->type();
  if (!leaf.dtype || AlwaysFits(type.dtype, *leaf.dtype)) return array;
  auto converted = ConvertedTo(*leaf.dtype, array, "input " + Quoted(name));
  if (!array->in_memory()) return converted;
  return SamplesOf(converted->All());
}

// The samples of an input that has them on another axis than the first.
std::shared_ptr<const Samples> Across(const Graph& graph, const std::string& name,
                                      const Samples& array) {
  Require(!array.is_joined(), "input ", Quoted(name), " has its samples on axis ",
          graph.signature().ports.BatchAxisOf(name),
          ", but shards are joined along the first. Put its array into one file.");
  return SamplesOf(SamplesFirst(graph, {{name, array.All()}}).at(name));
}

std::map<int64_t, Ints> ByLength(const Samples& ragged, IntSpan samples) {
  std::map<int64_t, Ints> groups;
  for (const int64_t sample : samples) groups[ragged.TypeOf({sample}).size()].push_back(sample);
  return groups;
}

NamedSamples SamplesOfEach(const NamedTensors& arrays) {
  NamedSamples samples;
  for (const auto& [name, array] : arrays) samples[name] = SamplesOf(array);
  return samples;
}

}  // namespace

Dataset::Dataset(const Graph& graph, absl::Span<const ValueId> values, const NamedTensors& arrays,
                 Warnings* warnings, const Evaluator& evaluator)
    : Dataset(Of(graph, values, SamplesOfEach(arrays), warnings, evaluator)) {}

Dataset Dataset::Of(const Graph& graph, absl::Span<const ValueId> values,
                    const NamedSamples& arrays, Warnings* warnings, const Evaluator& evaluator) {
  const std::vector<const Leaf*> inputs = NeededInputs(graph, values);
  NamedTensors names;
  for (const auto& [name, array] : arrays) names[name] = {};
  RequireFed(graph, inputs, names);
  NamedSamples needed;
  for (const Leaf* input : inputs) {
    const auto found = arrays.find(graph.NameOf(input->value));
    if (found == arrays.end()) continue;
    const auto& [name, array] = *found;
    Leaf leaf = *input;
    const int64_t axis = graph.signature().ports.BatchAxisOf(name);
    if (leaf.shape && axis >= 0 && axis < std::ssize(*leaf.shape)) (*leaf.shape)[axis] = kAnySize;
    CheckDeclaredShape(graph, leaf, array->type(), warnings);
    needed[name] = InDeclaredDType(leaf, name, axis <= 0 ? array : Across(graph, name, *array));
  }
  NamedTensors whole;
  for (const std::string& name : FindWholeInputs(graph, values, needed, evaluator, warnings)) {
    whole[name] = needed.extract(name).mapped()->All();
  }
  AddTokenInputs(graph, inputs, needed, whole);
  return {std::move(needed), std::move(whole)};
}

Dataset::Dataset(NamedSamples samples, NamedTensors whole)
    : samples_(std::move(samples)), whole_(std::move(whole)) {
  std::string first;
  for (const auto& [name, array] : samples_) {
    const Shape& shape = array->type().shape;
    if (shape.empty()) continue;
    if (size_ < 0) std::tie(first, size_) = std::pair(name, shape[0]);
    Require(shape[0] == size_, Quoted(first), " has ", size_, " samples, but ", Quoted(name),
            " has ", shape[0], ". ", kAxisAdvice);
  }
  is_one_batch_ = size_ < 0 && !whole_.empty();
  if (is_one_batch_) size_ = 1;
  Require(size_ >= 0, "the loss depends on no array of samples.");
  Require(size_ > 0, Quoted(first), " holds no samples.");
  first_sample_ = Take({0});
}

NamedTensors Dataset::Take(IntSpan samples) const {
  NamedTensors taken;
  for (const auto& [name, array] : samples_) taken[name] = array->Take(samples);
  return taken;
}

const Samples* Dataset::FindRagged() const {
  for (const auto& [name, array] : samples_) {
    if (array->is_ragged()) return array.get();
  }
  return nullptr;
}

bool Dataset::SortByLength(absl::Span<int64_t> samples) const {
  const Samples* ragged = FindRagged();
  if (ragged == nullptr) return false;
  int64_t* next = samples.data();
  for (const auto& [length, group] : ByLength(*ragged, samples))
    next = std::ranges::copy(group, next).out;
  return true;
}

std::vector<Ints> Dataset::BatchesByLength() const {
  // Enough to keep products at full speed, and few enough for a layer's results to stay in cache.
  constexpr int64_t kTokensOfABatch = 1024;
  const Samples* ragged = FindRagged();
  if (ragged == nullptr) return {};
  std::vector<Ints> batches;
  for (const auto& [length, group] : ByLength(*ragged, Iota(size_))) {
    const int64_t count = std::max<int64_t>(kTokensOfABatch / length, 1);
    for (int64_t first = 0; first < std::ssize(group); first += count) {
      const IntSpan batch = IntSpan(group).subspan(first, count);
      batches.emplace_back(batch.begin(), batch.end());
    }
  }
  std::ranges::reverse(batches);
  return batches;
}

Dataset Dataset::With(const NamedTensors& arrays) const {
  NamedSamples samples;
  NamedTensors whole;
  for (const auto& [name, array] : arrays) {
    if (whole_.contains(name)) {
      whole[name] = array;
    } else {
      samples[name] = SamplesOf(array);
    }
  }
  return {std::move(samples), std::move(whole)};
}

Dataset Dataset::Subset(IntSpan samples) const {
  NamedSamples chosen = samples_;
  for (auto& [name, array] : chosen) {
    if (!array->type().shape.empty()) array = ChosenFrom(array, samples);
  }
  return {std::move(chosen), whole_};
}

Dataset Dataset::For(const Graph& graph, ValueId value) const {
  const std::vector<bool> needed = graph.Ancestors({value});
  NamedSamples chosen = samples_;
  std::erase_if(chosen, [&](const auto& named) { return !needed[graph.Find(named.first)]; });
  return {std::move(chosen), whole_};
}

}  // namespace flatgrad::runtime
