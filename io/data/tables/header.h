// Finds a table's header among the titles, notes and units that people put around it. Internal.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/data/tables/csv.h"

namespace flatgrad {

struct TableLayout {
  std::vector<std::string> names;  // Empty if there is no header. A column's may be "".
  // The header as it is written, so as to know it again; empty if it could also be a sample.
  std::vector<std::string> header_cells;
  size_t width = 0;             // With any columns after the last name.
  int64_t first_row = 0;        // Below the header or the titles.
  int64_t units_row = 0;        // One that is skipped between the header and the data, or 0.
  int64_t doubtful_header = 0;  // Its row, if it holds numbers and nothing but they tell; or 0.

  size_t named_width() const { return names.empty() ? width : names.size(); }
};

enum class FirstRow : uint8_t { kSample, kLikelyHeader, kHeader };

// Tells a header from a sample where words above numbers do not: a header of years or wavelengths,
// one that pandas numbered, and any header of a table that holds only words.
FirstRow JudgeFirstRow(const std::vector<std::string>& cells,
                       absl::Span<const std::vector<std::string>* const> below);

// `header_row` is the header's number, or 0 if there is none. Without it, the header is the row
// that holds most of the `expected` names, or else the fullest row of words above the numbers, or
// else a first row that is unlike those below it. Refuses (refusal.h) a table with no data, or
// whose header is in doubt.
TableLayout FindLayout(const CsvText& text, std::optional<int64_t> header_row,
                       absl::Span<const std::string> expected);

}  // namespace flatgrad
