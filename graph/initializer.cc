#include "flatgrad/graph/initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_join.h"
#include "flatgrad/graph/random.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kInitializers[] = {"zeros",          "ones",       "uniform",
                                               "glorot_uniform", "he_uniform", "normal"};

Tensor Draw(absl::string_view initializer, const TensorType& type, uint64_t key) {
  Tensor tensor = Tensor::Zeros(type);
  const int64_t size = tensor.size();
  if (initializer == "zeros" || size == 0) return tensor;
  const double fan_out = type.shape.empty() ? 1 : static_cast<double>(type.shape.back());
  const double fan_in = type.shape.size() < 2 ? fan_out : static_cast<double>(size) / fan_out;
  const double bound = std::sqrt(initializer == "glorot_uniform" ? 6 / (fan_in + fan_out)
                                 : initializer == "he_uniform"   ? 6 / fan_in
                                                                 : 1 / fan_in);
  for (int64_t i = 0; i < size; ++i) {
    const double unit = RandomUnit(key, 2 * i);
    if (initializer == "ones") {
      tensor.Set(i, 1);
    } else if (initializer == "normal") {  // Box and Muller's transform.
      const double angle = 2 * std::numbers::pi * RandomUnit(key, 2 * i + 1);
      tensor.Set(i, std::sqrt(-2 * std::log1p(-unit)) * std::cos(angle));
    } else {
      tensor.Set(i, (2 * unit - 1) * bound);
    }
  }
  return tensor;
}

}  // namespace

void CheckInitializer(absl::string_view initializer) {
  if (std::ranges::find(kInitializers, initializer) != std::end(kInitializers)) return;
  Refuse("unknown initializer ", Quoted(initializer), ". The choices are ",
         absl::StrJoin(kInitializers, ", "), ".");
}

void InitializeParameters(Graph& graph, uint64_t seed) {
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter || leaf.data) continue;
    const uint64_t key = RandomKey(seed, graph.NameOf(leaf.value));
    leaf.data = Draw(leaf.initializer, {*leaf.dtype, *leaf.shape}, key);
    leaf.initializer.clear();
  }
}

}  // namespace flatgrad
