// Splits CSV text into rows and cells. Internal; bad text is refused (refusal.h).
#pragma once

#include <string>

#include "absl/types/span.h"
#include "io/files/input_file.h"

namespace flatgrad {

struct CsvText {
  InputFile file;
  std::string encoding;  // As in text.h.
  char separator = ',';  // A space stands for any run of spaces.
  bool keeps_spaces = false;
};

// Each trimmed, unless the text keeps its spaces.
using Cells = absl::Span<const absl::string_view>;

// Up to the last that is not empty.
Cells Written(Cells cells);

// Calls `take` for each line that is not blank, for as long as it returns true. Rows are numbered
// as a spreadsheet shows them, from 1 and with the blank ones. Only one row is in memory at a time.
void ForEachCsvRow(const CsvText& text, absl::FunctionRef<bool(int64_t row, Cells)> take);

// The separator that a first line "sep=;" names, or else the one that splits the first rows most
// evenly. Spaces count only between numbers.
char FindSeparator(const CsvText& text);

// Whether `bytes` start like text in any encoding, and not like a binary format.
bool LooksLikeText(absl::string_view bytes);

// `text` as one cell of a line with commas, in quotes if it needs them. What a spreadsheet would
// take for a formula gets an apostrophe before it.
std::string CsvCell(absl::string_view text);

}  // namespace flatgrad
