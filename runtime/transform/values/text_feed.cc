#include "runtime/transform/values/text_feed.h"

#include <algorithm>

#include "base/refusal.h"
#include "graph/signature.h"

namespace flatgrad::runtime {
namespace {

const Cache* CacheNamed(const TextInput& text, const std::string& name) {
  const auto found = std::ranges::find(text.caches, name, &Cache::input);
  return found == text.caches.end() ? nullptr : &*found;
}

int64_t TokensInCaches(const TextInput& text, GivenArrays given) {
  const auto cache = std::ranges::find_if_not(text.caches, &Cache::is_state);
  if (cache == text.caches.end()) return 0;
  const Tensor array = given(cache->input);
  return array && cache->token_axis < array.rank() ? array.shape()[cache->token_axis] : 0;
}

// Padding takes up no position, on either side.
Tensor Positions(const Shape& shape, int64_t first, int64_t past, const Tensor& mask) {
  const bool has_mask = mask && mask.shape() == Shape{shape[0], past + shape[1]};
  const Tensor seen = has_mask ? mask.Cast(kBool) : Tensor();
  Tensor positions = Tensor::Uninitialized({kInt64, shape});
  auto* next = positions.mutable_data<int64_t>();
  for (int64_t row = 0, place = 0; row < shape[0]; ++row) {
    for (int64_t at = 0, count = 0; at < past + shape[1]; ++at, ++place) {
      count += !has_mask || seen.data<bool>()[place] ? 1 : 0;
      if (at >= past) *next++ = first + std::max<int64_t>(count - 1, 0);
    }
  }
  return positions;
}

}  // namespace

bool FollowsFromTokens(const Graph& graph, const Leaf& leaf,
                       absl::FunctionRef<bool(const std::string&)> is_given) {
  const TextInput* text = graph.signature().preparation.text.get();
  if (text == nullptr || leaf.kind != LeafKind::kInput || leaf.data) return false;
  const std::string& name = graph.NameOf(leaf.value);
  if (!is_given(text->tokens) || is_given(name)) return false;
  if (CacheNamed(*text, name) != nullptr) {
    return std::ranges::none_of(text->caches, is_given, &Cache::input);
  }
  return name == text->mask || name == text->positions || name == text->segments ||
         name == text->has_past;
}

bool FollowsFromTokens(const Graph& graph, const Leaf& leaf, const NamedTensors& given) {
  return FollowsFromTokens(graph, leaf,
                           [&](const std::string& name) { return given.contains(name); });
}

bool MayBeLeftOut(const Graph& graph, const Leaf& leaf) {
  return FollowsFromTokens(graph, leaf, [&](const std::string& name) {
    return name == graph.signature().preparation.text->tokens;
  });
}

bool IsOfTokens(const Graph& graph, const Leaf& leaf) {
  const TextInput* text = graph.signature().preparation.text.get();
  return text != nullptr && (graph.NameOf(leaf.value) == text->tokens || MayBeLeftOut(graph, leaf));
}

Tensor FilledIn(const TextInput& text, const std::string& name, std::optional<DType> dtype,
                GivenArrays given) {
  const int64_t past = TokensInCaches(text, given);
  if (name == text.has_past) {
    return Tensor::FromInts({dtype.value_or(kBool), {1}}, {past > 0 ? 1 : 0});
  }
  const Tensor tokens = given(text.tokens);
  if (tokens.rank() != 2) {
    Refuse("input ", Quoted(text.tokens), " takes tokens as [batch, length], but its array is ",
           ToString(tokens.type()), ".");
  }
  const Shape& shape = tokens.shape();
  if (const Cache* cache = CacheNamed(text, name)) {
    RequireKnownSize(*cache);
    TensorType type = cache->empty;
    type.shape[0] = shape[0];
    return Tensor::Zeros(type);
  }
  if (name == text.segments) return Tensor::Zeros({dtype.value_or(kInt64), shape});
  if (name == text.positions) {
    return AlongPositionAxes(text, Positions(shape, text.first_position, past, given(text.mask)))
        .Cast(dtype.value_or(kInt64));
  }
  Tensor ones = Tensor::Uninitialized({kInt64, {shape[0], past + shape[1]}});
  std::fill_n(ones.mutable_data<int64_t>(), ones.size(), 1);
  return ones.Cast(dtype.value_or(kInt64));
}

Tensor FilledIn(const Graph& graph, const Leaf& leaf, const NamedTensors& given) {
  return FilledIn(*graph.signature().preparation.text, graph.NameOf(leaf.value), leaf.dtype,
                  [&](const std::string& name) {
                    const auto found = given.find(name);
                    return found == given.end() ? Tensor() : found->second;
                  });
}

int64_t SampleAxisOf(const TextInput& text, const std::string& name) {
  const bool are_positions = name == text.positions && name != text.segments &&
                             name != text.has_past && CacheNamed(text, name) == nullptr;
  return are_positions && text.position_axes > 0 ? 1 : 0;
}

void FillIn(const Graph& graph, absl::Span<const Leaf* const> inputs, NamedTensors& arrays) {
  NamedTensors filled;
  for (const Leaf* leaf : inputs) {
    if (FollowsFromTokens(graph, *leaf, arrays)) {
      filled[graph.NameOf(leaf->value)] = FilledIn(graph, *leaf, arrays);
    }
  }
  arrays.merge(filled);
}

void RequireKnownSize(const Cache& cache) {
  if (std::ranges::count(cache.empty.shape, kAnySize) == 0) return;
  Refuse("the cache ", Quoted(cache.input), " is ", ToString(cache.empty),
         " when it is empty, and nothing tells the size that is -1. Put the model's config.json "
         "or genai_config.json beside it.");
}

}  // namespace flatgrad::runtime
