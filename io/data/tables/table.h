// A CSV file as spreadsheets and people save it, or columns that lie in memory. Internal; bad text
// is refused (refusal.h).
//
// It keeps no cells. Opening reads the file once to survey its columns, and each later visit reads
// it again, so its memory does not grow with the rows.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/data/tables/cell.h"
#include "io/data/tables/survey.h"

namespace flatgrad {

// Each is found out from the file, unless it is set here.
struct CsvOptions {
  std::string encoding;               // One of iconv's names; else UTF-8, or UTF-16 with its mark.
  char separator = 0;                 // ' ' stands for any run of spaces.
  char decimal = 0;                   // '.' or ','.
  std::optional<int64_t> header_row;  // From 1, or 0 for none.
  DateOrder date_order = DateOrder::kUnknown;
};

// Numbers, where NaN is an empty cell, or else texts. Its owner keeps the elements alive.
struct MemoryColumn {
  std::string name;
  // A float64 or int64 vector. With `texts`, it has each row's place among those, or a negative one
  // for an empty cell. If it is unset, there is a text for each row.
  Tensor values;
  std::optional<absl::Span<const std::string>> texts;
};

class Table {
 public:
  using RowTaker = absl::FunctionRef<void(int64_t row, Cells)>;

  // `expected` are names that the header is likely to hold.
  Table(InputFile file, const CsvOptions& options, absl::Span<const std::string> expected = {});
  // Each row is a sample, and they are numbered from 1.
  Table(std::vector<MemoryColumn> columns, const CsvOptions& options);

  bool has_header() const { return !layout_.names.empty(); }
  int64_t doubtful_header() const { return layout_.doubtful_header; }
  int64_t rows() const { return survey_.samples; }
  const std::vector<SkippedRows>& skipped() const { return survey_.skipped; }
  const std::vector<ColumnFacts>& columns() const { return survey_.columns; }

  // Each row of data, with a cell for every column. The methods below say what a cell holds. Its
  // own text shows only whether it is empty, and which word it is if it is no number.
  void ForEachRow(RowTaker take) const;

  // From now on, the rows that `lacks_label` picks are no samples.
  void SkipUnlabelled(absl::FunctionRef<bool(int64_t row, Cells)> lacks_label);

  // Whether the cell is empty or says that it has no value. Refuses one past the end of its row,
  // since that row may have lost any of its cells.
  bool IsGap(int64_t row, size_t column, absl::string_view cell) const {
    const bool ends_in_a_digit = !cell.empty() && cell.back() >= '0' && cell.back() <= '9';
    return !ends_in_a_digit && IsGapInText(row, column, cell);
  }

  CellNumber Parsed(int64_t row, size_t column, absl::string_view cell) const {
    return IsInMemory(cell) ? NumberInMemory(row, column) : ParseNumber(cell);
  }
  std::string Text(int64_t row, size_t column, absl::string_view cell) const;

  // A cell's number, or its text with a whole number in one spelling ("1.0" as "1") and accents
  // composed, or its date in days since 1970. Each refuses a cell that has none, by its row and
  // column. A column of TRUE and FALSE has the numbers 1 and 0.
  double Number(int64_t row, size_t column, absl::string_view cell) const;
  std::string Word(int64_t row, size_t column, absl::string_view cell) const;
  double Days(int64_t row, size_t column, absl::string_view cell, DateOrder order) const;

  // As the user says, or else as the column's dates show, or else the table's other dates.
  DateOrder OrderOfDates(size_t column) const;

  // `row 7, column 2 ("width")`, to start a message.
  std::string Place(int64_t row, size_t column) const;

 private:
  // The cell of each number that has no text.
  static constexpr char kInMemory[] = "0";
  static bool IsInMemory(absl::string_view cell) { return cell.data() == kInMemory; }

  void ForEachWrittenRow(absl::FunctionRef<bool(int64_t, Cells)> take) const;
  absl::string_view CellInMemory(int64_t row, size_t column) const;
  CellNumber NumberInMemory(int64_t row, size_t column) const {
    const Tensor& values = memory_[column].values;
    const double value = values.dtype() == kFloat64
                             ? values.data<double>()[row - 1]
                             : static_cast<double>(values.data<int64_t>()[row - 1]);
    return {value, value};
  }
  bool IsGapInText(int64_t row, size_t column, absl::string_view cell) const;
  double NumberOfText(int64_t row, size_t column, absl::string_view cell) const;

  CsvText text_;
  std::vector<MemoryColumn> memory_;  // In place of the text.
  char decimal_;                      // As the user gave it, as is the next.
  DateOrder date_order_;
  TableLayout layout_;
  Survey survey_;
};

}  // namespace flatgrad
