// Lists of names in messages. Internal.
#pragma once

#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace flatgrad::runtime {

// `"a", "b" and 3 more`, for a message.
std::string QuotedList(absl::Span<const std::string> names, size_t most = 12);

// As in spelling.h.
std::string DidYouMeanOneOf(absl::string_view name, absl::Span<const std::string> known);

}  // namespace flatgrad::runtime
