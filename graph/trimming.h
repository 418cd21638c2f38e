// What a trimmed library keeps; see docs/packaging.md. Internal.
//
// A trimmed build compiles each source file that includes this header once more, against another
// kept.h, and leaves the rest to the linker. The compiler drops what follows a sure refusal. All
// that depends on kept.h is static, since both kinds of object file meet in one library.
#pragma once

#include <string_view>
#include <tuple>
#include <utility>

#include "absl/strings/string_view.h"
#include "graph/kept.h"
#include "graph/scalar.h"

namespace flatgrad {

// `word` is a part, such as "onnx", or an op's name.
static constexpr bool Keeps(std::string_view word) {
  for (const std::string_view left_out : kLeftOut) {
    if (word == left_out) return false;
  }
  return true;
}

static constexpr bool Keeps(DType dtype) {
  return (kLeftOutDTypes >> static_cast<int>(dtype) & 1) == 0;
}

// Says how to get `what` back: by `word`.
[[noreturn]] void RefuseLeftOut(absl::string_view what, absl::string_view word);

// For element-wise loops, which the compiler drops when they follow a call that cannot return.
// Those of float64 always stay, since rates and constants are worked out in it.
template <typename T>
[[gnu::always_inline]] static inline void RequireKept() {
  using Types = std::tuple<bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
                           uint64_t, Float16, BFloat16, float, double>;  // In DType's order.
  constexpr auto kDType = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return DType((... + (std::is_same_v<T, std::tuple_element_t<kIndex, Types>> ? kIndex : 0)));
  }
  (std::make_index_sequence<kDTypeCount>());
  if constexpr (!Keeps(kDType) && kDType != kFloat64) RefuseLeftOut("a dtype", NameOf(kDType));
}

}  // namespace flatgrad
