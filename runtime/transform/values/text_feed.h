// The inputs that follow from a model's tokens (graph/text_input.h), for a caller who leaves them
// out: a mask of ones, the positions, one segment, and empty caches. Internal; a misfit is refused
// (refusal.h).
#pragma once

#include "absl/functional/function_ref.h"
#include "graph/graph.h"
#include "graph/text_input.h"

namespace flatgrad::runtime {

// The array that is given for an input, or no tensor.
using GivenArrays = absl::FunctionRef<Tensor(const std::string& name)>;

// Whether `leaf` can be left out beside the inputs that are given. Caches go all or none.
bool FollowsFromTokens(const Graph& graph, const Leaf& leaf,
                       absl::FunctionRef<bool(const std::string& name)> is_given);
bool FollowsFromTokens(const Graph& graph, const Leaf& leaf, const NamedTensors& given);

// The same, if only the tokens are given.
bool MayBeLeftOut(const Graph& graph, const Leaf& leaf);
// Whether it is such an input, or else the tokens' own.
bool IsOfTokens(const Graph& graph, const Leaf& leaf);

// The array for an input that follows, which is int64 unless it declares a dtype.
Tensor FilledIn(const TextInput& text, const std::string& name, std::optional<DType> dtype,
                GivenArrays given);
Tensor FilledIn(const Graph& graph, const Leaf& leaf, const NamedTensors& given);

// Along which axis such an array has its samples.
int64_t SampleAxisOf(const TextInput& text, const std::string& name);

// Adds the arrays of those `inputs` that follow from the others.
void FillIn(const Graph& graph, absl::Span<const Leaf* const> inputs, NamedTensors& arrays);

// Refuses a cache that has a size which nothing told.
void RequireKnownSize(const Cache& cache);

}  // namespace flatgrad::runtime
