// JSON inside other people's formats. Internal.
#pragma once

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/refusal.h"

namespace flatgrad {

// A value takes up to 50 times its text. And the parser cannot run out of memory in good order,
// since it allocates to free a tree. A safetensors header has about 8 values for each array.
inline constexpr int64_t kMaxJsonValues = 4'000'000;

// Text that is not JSON gives a discarded value. Refuses too many values, before it makes any.
inline nlohmann::json ParseBoundedJson(absl::string_view text) {
  const auto opens_value = [](char mark) { return mark == ',' || mark == '[' || mark == '{'; };
  Require(std::ranges::count_if(text, opens_value) <= kMaxJsonValues,
          "its JSON has more than the limit of ", kMaxJsonValues, " commas and opening brackets");
  return nlohmann::json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
}

}  // namespace flatgrad
