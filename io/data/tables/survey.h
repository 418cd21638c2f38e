// What one pass over a table finds: which rows are samples, and what each column holds. Internal;
// bad text is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/preparation.h"
#include "io/data/tables/header.h"
#include "io/data/tables/moments.h"

namespace flatgrad {

struct ColumnFacts {
  std::string name;     // "" if the header gives none.
  int64_t numbers = 0;  // How many cells hold one.
  int64_t words = 0;    // How many hold other text that does not mean "missing".
  int64_t dates = 0;    // Of those. They are counted only while most are dates.
  DateOrder date_order = DateOrder::kUnknown;  // That of the first date that shows one.
  bool is_whole = true;                        // Of the numbers, as are all that follow.
  int64_t zeros = 0;
  int64_t ones = 0;
  bool counts_rows = true;  // Each is 1 more than the one above.
  Moments moments;
  char decimal = 0;        // 0 if the file does not tell.
  absl::string_view unit;  // The first that a number has (cell.h), and its row.
  int64_t unit_row = 0;

  bool is_empty() const { return numbers + words == 0; }
  bool holds_words() const { return words > numbers; }
  bool holds_dates() const { return holds_words() && 2 * dates > words + numbers; }
};

// Rows below the header that are not blank and yet are no samples.
struct SkippedRows {
  enum class Kind : uint8_t { kEmpty, kUnits, kHeader, kSummary, kNote, kUnlabelled };

  Kind kind;
  int64_t first = 0;
  int64_t count = 1;
  int64_t samples_above = 0;
};

struct Survey {
  std::vector<ColumnFacts> columns;
  int64_t samples = 0;
  std::vector<SkippedRows> skipped;  // In order. Empty rows below the last sample do not count.
};

// `decimal` is the user's mark, or 0.
Survey SurveyOf(const CsvText& text, const TableLayout& layout, char decimal);

}  // namespace flatgrad
