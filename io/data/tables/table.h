// A CSV file as spreadsheets and people save it. Internal; bad text is refused (refusal.h).
//
// It keeps no cells. Opening reads the file once to survey its columns, and each later visit reads
// it again, so its memory does not grow with the rows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/data/tables/survey.h"

namespace flatgrad {

// Each is found out from the file, unless it is set here.
struct CsvOptions {
  std::string encoding;               // One of iconv's names; else UTF-8, or UTF-16 with its mark.
  char separator = 0;                 // ' ' stands for any run of spaces.
  char decimal = 0;                   // '.' or ','.
  std::optional<int64_t> header_row;  // From 1, or 0 for none.
};

class Table {
 public:
  // `expected` are names that the header is likely to hold.
  Table(InputFile file, const CsvOptions& options, absl::Span<const std::string> expected = {});

  bool has_header() const { return !layout_.names.empty(); }
  int64_t doubtful_header() const { return layout_.doubtful_header; }
  int64_t rows() const { return survey_.samples; }
  const std::vector<SkippedRows>& skipped() const { return survey_.skipped; }
  const std::vector<ColumnFacts>& columns() const { return survey_.columns; }

  // Each row of data, with a cell for every column.
  void ForEachRow(absl::FunctionRef<void(int64_t row, Cells)> take) const;

  // A cell's number, or its text with a whole number in one spelling ("1.0" as "1") and accents
  // composed. Both refuse a cell that has none, by its row and column. A column of TRUE and FALSE
  // has the numbers 1 and 0.
  double Number(int64_t row, size_t column, absl::string_view cell) const;
  std::string Word(int64_t row, size_t column, absl::string_view cell) const;

  // `row 7, column 2 ("width")`, to start a message.
  std::string Place(int64_t row, size_t column) const;

 private:
  double NumberOfText(int64_t row, size_t column, absl::string_view cell) const;

  CsvText text_;
  char decimal_;  // As the user gave it.
  TableLayout layout_;
  Survey survey_;
};

}  // namespace flatgrad
