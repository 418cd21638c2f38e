// JSON in other people's files, within the bounds of docs/limits.md. Internal.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/os.h"
#include "base/refusal.h"

namespace flatgrad {

// A value takes up to 50 times its text. And the parser cannot run out of memory in good order,
// since it allocates to free a tree. A safetensors header has about 8 values for each array.
inline constexpr int64_t kMaxJsonValues = 4'000'000;
// The library recurses to copy, compare or print a value.
inline constexpr int kMaxJsonDepth = 64;
// The largest models' indices of shards take about 15 MB.
inline constexpr size_t kMaxConfigBytes = size_t{1} << 26;

// Refuses a file that is too large before it reads any of it.
SharedBytes ReadJsonText(const std::string& path, size_t most_bytes = kMaxConfigBytes);

// Refuses too many values, or too deep ones. Python writes NaN and Infinity, which are not JSON: if
// the text has any, the result is a copy with null in their places.
std::optional<std::string> PrepareJson(absl::string_view text);

// Text that is not JSON gives a discarded value. A byte order mark is skipped.
inline nlohmann::json ParseBoundedJson(absl::string_view text) {
  const std::optional<std::string> mended = PrepareJson(text);
  if (mended) text = *mended;
  return nlohmann::json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
}

// The text of each item, so that a list of any length can be parsed piece by piece. Nothing unless
// the text is one list.
std::optional<std::vector<absl::string_view>> ItemsOfJsonList(absl::string_view text);

}  // namespace flatgrad
