#include "graph/initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_join.h"
#include "base/random.h"
#include "base/refusal.h"
#include "graph/fans.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kInitializers[] = {"zeros",          "ones",       "uniform",
                                               "glorot_uniform", "he_uniform", "normal"};

Tensor Draw(absl::string_view initializer, const TensorType& type, Fans fans, uint64_t key) {
  Tensor tensor = Tensor::Zeros(type);
  const int64_t size = tensor.size();
  if (initializer == "zeros" || size == 0) return tensor;
  const double bound = std::sqrt(initializer == "glorot_uniform" ? 6 / (fans.in + fans.out)
                                 : initializer == "he_uniform"   ? 6 / fans.in
                                                                 : 1 / fans.in);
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

std::vector<Leaf*> ParametersOf(Graph& graph, bool with_values) {
  std::vector<Leaf*> parameters;
  for (Leaf& leaf : graph.leaves) {
    if (leaf.kind == LeafKind::kParameter && static_cast<bool>(leaf.data) == with_values) {
      parameters.push_back(&leaf);
    }
  }
  return parameters;
}

}  // namespace

void CheckInitializer(absl::string_view initializer) {
  if (std::ranges::find(kInitializers, initializer) != std::end(kInitializers)) return;
  Refuse("unknown initializer ", Quoted(initializer), ". The choices are ",
         absl::StrJoin(kInitializers, ", "), ".");
}

void InitializeParameters(Graph& graph, uint64_t seed) {
  const std::vector<Leaf*> parameters = ParametersOf(graph, /*with_values=*/false);
  const std::vector<Fans> fans = FindFans(graph, parameters);
  for (size_t index = 0; index < parameters.size(); ++index) {
    Leaf& leaf = *parameters[index];
    const uint64_t key = RandomKey(seed, graph.NameOf(leaf.value));
    leaf.data = Draw(leaf.initializer, {*leaf.dtype, *leaf.shape}, fans[index], key);
    leaf.initializer.clear();
  }
}

void RedrawAsVersion1(Graph& graph, uint64_t seed) {
  const std::vector<Leaf*> parameters = ParametersOf(graph, /*with_values=*/true);
  const std::vector<Fans> fans = FindFans(graph, parameters);
  for (size_t index = 0; index < parameters.size(); ++index) {
    Tensor& data = parameters[index]->data;
    const Fans by_shape = FansOfShape(data.shape());
    if (data.size() == 0 || fans[index] == by_shape) continue;
    for (const uint64_t tried : {seed, uint64_t{0}}) {
      const uint64_t key = RandomKey(tried, graph.NameOf(parameters[index]->value));
      for (const char* initializer : {"uniform", "glorot_uniform", "he_uniform"}) {
        const auto drew = [&](const Tensor& part) {
          return Draw(initializer, part.type(), fans[index], key).Identical(part);
        };
        // One row rules out stored weights quickly.
        if (drew(data.Rows(0, 1)) && drew(data))
          data = Draw(initializer, data.type(), by_shape, key);
      }
    }
  }
}

}  // namespace flatgrad
