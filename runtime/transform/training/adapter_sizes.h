// What the size of a model with an adapter says about how to train it. Internal.
#pragma once

#include <algorithm>

#include "graph/adapter.h"
#include "graph/signature.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {

// The fewest inputs that an adapted layer has, which in a transformer is its width.
inline int64_t WidthOf(const Graph& model) {
  const std::vector<const Leaf*> leaves = IndexLeaves(model);
  int64_t width = kMaxElements;
  for (const auto& [name, module] : model.signature().tensors.adapter->modules) {
    const Leaf* a = model.Find(module.a) == kNoValue ? nullptr : leaves[model.Find(module.a)];
    if (a != nullptr && a->data.size() > 0 && a->data.rank() > 0)
      width = std::min(width, a->data.size() / a->data.shape()[0]);
  }
  return width;
}

// How many tokens of a language model should run at once. For each, the backward pass needs about
// one float for every `width` weights. Together those may take half as much as the weights do.
inline int64_t TokensAtOnce(const Graph& model) {
  constexpr double kLeastBytes = 96 << 20;
  constexpr double kLeastTokens = 128;  // Products are within a tenth of their full speed.
  double bytes = 0;
  double weights = 1;
  for (const Leaf& leaf : model.leaves) {
    if (!leaf.data) continue;
    bytes += static_cast<double>(leaf.data.bytes());
    weights += static_cast<double>(leaf.data.size()) * (leaf.data.dtype() == kUInt8 ? 2 : 1);
  }
  const double bytes_of_token = 4 * weights / static_cast<double>(WidthOf(model));
  return static_cast<int64_t>(std::clamp<double>(std::max(bytes / 2, kLeastBytes) / bytes_of_token,
                                                 kLeastTokens, INT32_MAX));
}

}  // namespace flatgrad::runtime
