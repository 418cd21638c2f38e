// Lists and counts in messages. Internal.
#pragma once

#include <cstdint>
#include <string>

#include "absl/types/span.h"

namespace flatgrad {

// `"a", "b" and 3 more`, with at most `most` names.
std::string QuotedList(absl::Span<const std::string> names, size_t most = 12);

std::string Counted(int64_t count, const char* noun);  // "1 node", "2 nodes"

}  // namespace flatgrad
