// What a trimmed library keeps; see cmake/trim.cmake. The compiler drops the code behind a false
// Keeps or a sure refusal, and the linker then drops all that only that code named.
#pragma once

#include <algorithm>
#include <string_view>
#include <tuple>

#include "base/refusal.h"
#include "graph/scalar.h"

namespace flatgrad {

#if __has_include("graph/left_out.inc")  // tools/trim.cc writes it.
#include "graph/left_out.inc"
#else
constexpr std::string_view kLeftOut[] = {"(none)"};
constexpr uint32_t kLeftOutDTypes = 0;  // One bit each.
#endif

// `word` is a part, such as "onnx", an op's name, or the path of a family or a primitive. These are
// static, since the rooms that compile before the list is written see an empty one.
static constexpr bool KeepsWord(std::string_view word) {
  return std::count(std::begin(kLeftOut), std::end(kLeftOut), word) == 0;
}
// In a plain `if`, the compiler would leave that search, and all behind it, to run time.
static consteval bool Keeps(std::string_view word) { return KeepsWord(word); }
static constexpr bool Keeps(DType dtype) {
  return (kLeftOutDTypes >> static_cast<int>(dtype) & 1) == 0;
}

// Says how to get `what` back: by `word`.
[[noreturn]] inline void RefuseLeftOut(absl::string_view what, absl::string_view word) {
  RefuseWith(
      absl::StatusCode::kUnimplemented,
      absl::StrCat(what, " was left out of this trimmed build of flatgrad. To get it back, ",
                   "add ", Quoted(word), " to the CMake option FLATGRAD_KEEP, and rebuild."));
}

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
