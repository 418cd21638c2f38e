#include "runtime/train/data/dataset.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "base/random.h"
#include "base/refusal.h"
#include "graph/elements.h"
#include "graph/signature.h"
#include "runtime/train/data/whole_inputs.h"
#include "runtime/train/options.h"
#include "runtime/transform/batches/samples_first.h"
#include "runtime/transform/values/text_feed.h"

namespace flatgrad::runtime {
namespace {

class InMemory : public Samples {
 public:
  explicit InMemory(Tensor array) : Samples(array.type()), array_(std::move(array)) {}

  void Read(IntSpan samples, std::byte* rows) const override { CopyRows(array_, samples, rows); }
  bool in_memory() const override { return true; }

 private:
  Tensor array_;
};

class Converted : public Samples {
 public:
  Converted(std::shared_ptr<const Samples> stored, DType dtype, std::string what)
      : Samples({dtype, stored->type().shape}),
        stored_(std::move(stored)),
        what_(std::move(what)) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    const Tensor converted = Convert(stored_->Take(samples), type().dtype, what_);
    std::memcpy(rows, converted.data(), converted.bytes());
  }
  TensorType TypeOf(IntSpan samples) const override {
    return {type().dtype, stored_->TypeOf(samples).shape};
  }
  bool is_ragged() const override { return stored_->is_ragged(); }

 private:
  std::shared_ptr<const Samples> stored_;
  std::string what_;
};

class Chosen : public Samples {
 public:
  Chosen(std::shared_ptr<const Samples> all, IntSpan chosen)
      : Samples(BatchType(all->type(), std::ssize(chosen))),
        all_(std::move(all)),
        chosen_(chosen.begin(), chosen.end()) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    if (is_ragged()) return all_->Read(PlacesOf(samples), rows);
    const int64_t bytes = type().bytes() / std::ssize(chosen_);
    int64_t places[256];  // In pieces, so as to allocate nothing.
    for (size_t begin = 0; begin < samples.size(); begin += std::size(places)) {
      const IntSpan piece = samples.subspan(begin, std::size(places));
      std::ranges::transform(piece, places, [&](int64_t sample) { return chosen_[sample]; });
      all_->Read({places, piece.size()}, rows + begin * bytes);
    }
  }
  bool in_memory() const override { return all_->in_memory(); }
  TensorType TypeOf(IntSpan samples) const override {
    return is_ragged() ? all_->TypeOf(PlacesOf(samples)) : Samples::TypeOf(samples);
  }
  bool is_ragged() const override { return all_->is_ragged(); }

 private:
  Ints PlacesOf(IntSpan samples) const {
    Ints places;
    for (const int64_t sample : samples) places.push_back(chosen_[sample]);
    return places;
  }

  std::shared_ptr<const Samples> all_;
  std::vector<int64_t> chosen_;
};

// An input that follows from the tokens, and from their mask if there is one (text_feed.h).
class Following : public Samples {
 public:
  // `one` is the type of its array for one sample.
  Following(std::shared_ptr<const TextInput> text, std::string name, const TensorType& one,
            NamedSamples given)
      : Samples(TypeFor(*text, name, one, given.at(text->tokens)->type().shape)),
        text_(std::move(text)),
        name_(std::move(name)),
        given_(std::move(given)),
        tokens_(*given_.at(text_->tokens)) {}

  void Read(IntSpan samples, std::byte* rows) const override {
    if (type().size() == 0) return;
    const Tensor filled = FilledIn(*text_, name_, type().dtype, [&](const std::string& name) {
      return given_.contains(name) ? given_.at(name)->Take(samples) : Tensor();
    });
    const Tensor moved = WithAxisMoved(filled, SampleAxisOf(*text_, name_), 0);
    std::memcpy(rows, moved.data(), moved.bytes());
  }
  bool in_memory() const override { return true; }
  TensorType TypeOf(IntSpan samples) const override {
    return TypeFor(*text_, name_, type(), tokens_.TypeOf(samples).shape);
  }
  bool is_ragged() const override { return !is_cache_ && tokens_.is_ragged(); }

 private:
  static bool IsCache(const TextInput& text, const std::string& name) {
    return std::ranges::count(text.caches, name, &Cache::input) > 0;
  }

  // All but a cache end in an axis of tokens.
  static TensorType TypeFor(const TextInput& text, const std::string& name, TensorType type,
                            const Shape& tokens) {
    if (!IsCache(text, name)) type.shape.back() = tokens[1];
    return BatchType(std::move(type), tokens[0]);
  }

  const std::shared_ptr<const TextInput> text_;
  const std::string name_;
  const NamedSamples given_;
  const Samples& tokens_;
  const bool is_cache_ = IsCache(*text_, name_);
};

// Adds those of `inputs` that follow from the tokens among `samples`.
void AddFollowing(const Graph& graph, absl::Span<const Leaf* const> inputs, NamedSamples& samples,
                  NamedTensors& whole) {
  const std::shared_ptr<const TextInput>& text = graph.signature().preparation.text;
  if (!text) return;
  if (whole.contains(text->tokens)) return FillIn(graph, inputs, whole);
  const NamedSamples given = samples;
  NamedTensors first = whole;
  for (const auto& [name, array] : given) first[name] = array->All(1);
  for (const Leaf* leaf : inputs) {
    if (!FollowsFromTokens(graph, *leaf, first)) continue;
    const std::string& name = graph.NameOf(leaf->value);
    const Tensor filled = FilledIn(graph, *leaf, first);
    if (name == text->has_past) {
      whole[name] = filled;
    } else {
      samples[name] = std::make_shared<Following>(
          text, name, WithAxisMoved(filled, SampleAxisOf(*text, name), 0).type(), given);
    }
  }
}

// As it is if it only has to widen.
std::shared_ptr<const Samples> InDeclaredDType(const Leaf& leaf, const std::string& name,
                                               std::shared_ptr<const Samples> array) {
  const TensorType& type = array->type();
  if (!leaf.dtype || AlwaysFits(type.dtype, *leaf.dtype)) return array;
  const auto converted = std::make_shared<Converted>(array, *leaf.dtype, "input " + Quoted(name));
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

TensorType BatchType(TensorType type, int64_t count) {
  if (!type.shape.empty()) type.shape[0] = count;
  return type;
}

Tensor Samples::Take(IntSpan samples) const {
  Tensor batch = Tensor::Uninitialized(TypeOf(samples));
  Read(samples, batch.mutable_data());
  return batch;
}

std::shared_ptr<const Samples> SamplesOf(Tensor array) {
  return std::make_shared<InMemory>(std::move(array));
}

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
  AddFollowing(graph, inputs, needed, whole);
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
    if (!array->type().shape.empty()) array = std::make_shared<Chosen>(array, samples);
  }
  return {std::move(chosen), whole_};
}

Dataset Dataset::For(const Graph& graph, ValueId value) const {
  const std::vector<bool> needed = graph.Ancestors({value});
  NamedSamples chosen = samples_;
  std::erase_if(chosen, [&](const auto& named) { return !needed[graph.Find(named.first)]; });
  return {std::move(chosen), whole_};
}

// Fisher and Yates's shuffle. The remainder's bias is below size / 2^64.
void Shuffle(uint64_t seed, int64_t epoch, absl::Span<int64_t> order) {
  const uint64_t key = RandomBits(RandomKey(seed, "shuffle"), epoch);
  std::iota(order.begin(), order.end(), 0);
  for (size_t count = order.size(); count > 1; --count) {
    std::swap(order[count - 1], order[RandomBits(key, count) % count]);
  }
}

void GroupByLength(const Dataset& data, int64_t batch, uint64_t seed, int64_t epoch,
                   absl::Span<int64_t> order) {
  // The last, shorter run keeps its samples, so that those differ from epoch to epoch.
  Ints sorted(order.begin(), order.end() - std::ssize(order) % batch);
  if (!data.SortByLength(absl::MakeSpan(sorted))) return;
  Ints runs(sorted.size() / batch);
  Shuffle(RandomKey(seed, "runs"), epoch, absl::MakeSpan(runs));
  int64_t* next = order.data();
  for (const int64_t run : runs) next = std::copy_n(&sorted[run * batch], batch, next);
}

ValidationSplit ValidationSplit::Of(const TrainOptions& options) {
  return {options.validation_split, options.shuffle, options.seed};
}

std::vector<bool> ValidationSplit::HeldOut(int64_t count) const {
  std::vector<bool> held_out(count);
  if (part == 0) return held_out;
  const int64_t held = std::max<int64_t>(std::llround(part * static_cast<double>(count)), 1);
  Require(held < count, "a validation split of ", part, " leaves none of the ", count,
          " samples to train on.");
  Ints order = Iota(count);
  if (shuffle) Shuffle(seed, /*epoch=*/0, absl::MakeSpan(order));
  for (const int64_t sample : IntSpan(order).last(held)) held_out[sample] = true;
  return held_out;
}

}  // namespace flatgrad::runtime
