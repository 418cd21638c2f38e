#include "graph/initializer.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_join.h"
#include "base/random.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

constexpr absl::string_view kInitializers[] = {"zeros",          "ones",       "uniform",
                                               "glorot_uniform", "he_uniform", "normal"};

}  // namespace

void CheckInitializer(absl::string_view initializer) {
  if (std::ranges::find(kInitializers, initializer) != std::end(kInitializers)) return;
  Refuse("unknown initializer ", Quoted(initializer), ". The choices are ",
         absl::StrJoin(kInitializers, ", "), ".");
}

Tensor DrawValues(absl::string_view initializer, const TensorType& type, Fans fans, uint64_t key) {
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

}  // namespace flatgrad
