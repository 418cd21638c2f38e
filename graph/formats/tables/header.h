// Finds a table's header among the titles, notes and units that people put around it. Internal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "flatgrad/graph/formats/tables/csv.h"

namespace flatgrad {

struct TableLayout {
  std::vector<std::string> names;  // Empty if there is no header. A column's may be "".
  size_t width = 0;
  int64_t first_row = 0;  // Of the data.
  int64_t units_row = 0;  // One that is skipped between the header and the data, or 0.
};

// `header_row` is the header's number, or 0 if there is none. Without it, the header is the row
// that holds most of the `expected` names, or else the fullest row of words above the numbers.
// Refuses (refusal.h) a table with no data, or with two such rows.
TableLayout FindLayout(const CsvText& text, std::optional<int64_t> header_row,
                       absl::Span<const std::string> expected);

}  // namespace flatgrad
