// A CSV file as spreadsheets and people save it. Internal; bad text is refused (refusal.h).
//
// It keeps no cells. Opening reads the file once to survey its columns, and each later visit reads
// it again, so its memory does not grow with the rows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "flatgrad/graph/formats/tables/csv.h"
#include "flatgrad/graph/formats/tables/moments.h"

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
  struct Column {
    std::string name;      // "" if the header gives none.
    int64_t numbers = 0;   // How many cells hold one.
    int64_t words = 0;     // How many hold other text that does not mean "missing".
    bool is_whole = true;  // Of the numbers, as is the next.
    Moments moments;
    char decimal = 0;  // 0 if the file does not tell.

    bool is_empty() const { return numbers + words == 0; }
    bool holds_words() const { return words > numbers; }
  };

  // `expected` are names that the header is likely to hold.
  Table(SharedBytes bytes, const CsvOptions& options, absl::Span<const std::string> expected = {});

  bool has_header() const { return has_header_; }
  int64_t rows() const { return rows_; }
  int64_t units_row() const { return units_row_; }  // The number of a skipped row, or 0.
  const std::vector<Column>& columns() const { return columns_; }

  // Each row of data, with a cell for every column.
  void ForEachRow(absl::FunctionRef<void(int64_t row, Cells)> take) const;

  // A cell's number, or its text in one spelling ("1.0" as "1", and accents composed). Both refuse
  // a cell that has none, by its row and column.
  double Number(int64_t row, size_t column, absl::string_view cell) const;
  std::string Word(int64_t row, size_t column, absl::string_view cell) const;

  // `row 7, column 2 ("width")`, to start a message.
  std::string Place(int64_t row, size_t column) const;

 private:
  void Survey();
  // Each row of data, up to its last cell that is not empty.
  void ForEachWrittenRow(absl::FunctionRef<void(int64_t row, Cells)> take) const;

  CsvText text_;
  char decimal_;  // As the user gave it.
  bool has_header_ = false;
  int64_t first_row_ = 0;
  int64_t units_row_ = 0;
  int64_t rows_ = 0;
  std::vector<Column> columns_;
};

}  // namespace flatgrad
