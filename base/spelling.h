// Suggestions for a misspelt name. Internal.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace flatgrad {

// ` Did you mean "floormod"?` for the nearest known name, or nothing if none is near.
std::string DidYouMean(absl::string_view name, absl::Span<const absl::string_view> known);
std::string DidYouMean(absl::string_view name, absl::Span<const std::string> known);

}  // namespace flatgrad
