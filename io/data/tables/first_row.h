// Tells a header from a sample where words above numbers do not: a header of years or wavelengths,
// one that pandas numbered, and any header of a table that holds only words. Internal.
#pragma once

#include <string>
#include <vector>

#include "absl/types/span.h"

namespace flatgrad {

enum class FirstRow : uint8_t { kSample, kLikelyHeader, kHeader };

FirstRow JudgeFirstRow(const std::vector<std::string>& cells,
                       absl::Span<const std::vector<std::string>* const> below);

}  // namespace flatgrad
