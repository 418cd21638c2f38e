// Lists of users' names in messages. Internal.
#pragma once

#include <string>

#include "absl/types/span.h"

namespace flatgrad {

// `"a", "b" and 3 more`, with at most `most` names.
std::string NameList(absl::Span<const std::string> names, size_t most);

}  // namespace flatgrad
