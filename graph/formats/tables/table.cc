#include "flatgrad/graph/formats/tables/table.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/graph/formats/tables/header.h"

namespace flatgrad {
namespace {

// A column's numbers, as they read with one decimal mark.
struct Reading {
  Moments moments;
  bool is_whole = true;

  void Add(double number) {
    moments.Add(number);
    is_whole = is_whole && number == std::trunc(number);
  }
};

// Which decimal marks some cells can only be read with.
struct Marks {
  bool point = false;
  bool comma = false;

  char Sole() const { return point == comma ? '\0' : point ? '.' : ','; }
};

struct ColumnSurvey {
  Reading with_point;
  Reading with_comma;
  Marks marks;

  void Add(const CellNumber& number) {
    with_point.Add(number.Preferring(/*comma=*/false));
    with_comma.Add(number.Preferring(/*comma=*/true));
    marks.point |= std::isnan(number.with_comma);
    marks.comma |= std::isnan(number.with_point);
  }
};

bool StartsTotals(Cells cells) {
  const absl::string_view first = *std::ranges::find_if_not(cells, &absl::string_view::empty);
  return absl::EqualsIgnoreCase(first, "total") || absl::EqualsIgnoreCase(first, "totals") ||
         absl::EqualsIgnoreCase(first, "grand total");
}

std::string Shown(absl::string_view cell) {
  constexpr size_t kMostBytes = 60;
  return Quoted(cell.substr(0, kMostBytes)) + (cell.size() > kMostBytes ? "..." : "");
}

}  // namespace

Table::Table(SharedBytes bytes, const CsvOptions& options, absl::Span<const std::string> expected)
    : text_{std::move(bytes), options.encoding, options.separator}, decimal_(options.decimal) {
  RefuseStandIns(text_.bytes.view);
  if (text_.separator == 0) text_.separator = FindSeparator(text_);
  const TableLayout layout = FindLayout(text_, options.header_row, expected);
  has_header_ = !layout.names.empty();
  first_row_ = layout.first_row;
  units_row_ = layout.units_row;
  columns_.resize(layout.width);
  for (size_t column = 0; column < layout.names.size(); ++column) {
    columns_[column].name = layout.names[column];
  }
  Survey();
}

void Table::Survey() {
  std::vector<ColumnSurvey> surveys(columns_.size());
  int64_t last_row = 0;
  int64_t first_totals = 0;  // If the word also comes earlier, it is a value like any other.
  ForEachWrittenRow([&](int64_t row, Cells cells) {
    ++rows_;
    last_row = row;
    if (first_totals == 0 && StartsTotals(cells)) first_totals = row;
    for (size_t column = 0; column < cells.size(); ++column) {
      if (const CellNumber number = ParseNumber(cells[column])) {
        ++columns_[column].numbers;
        surveys[column].Add(number);
      } else if (!IsMissing(cells[column])) {
        ++columns_[column].words;
      }
    }
  });
  Require(first_totals != last_row, "row ", last_row, " holds totals, not a sample. Delete it.");
  Marks in_file;
  for (size_t index = 0; index < columns_.size(); ++index) {
    if (columns_[index].holds_words()) continue;
    in_file.point |= surveys[index].marks.point;
    in_file.comma |= surveys[index].marks.comma;
  }
  for (size_t index = 0; index < columns_.size(); ++index) {
    Column& column = columns_[index];
    const ColumnSurvey& survey = surveys[index];
    const Marks& marks = survey.marks.point || survey.marks.comma ? survey.marks : in_file;
    column.decimal = decimal_ != 0 ? decimal_ : marks.Sole();
    const Reading& reading = column.decimal == ',' ? survey.with_comma : survey.with_point;
    column.is_whole = reading.is_whole;
    column.moments = reading.moments;
  }
}

void Table::ForEachWrittenRow(absl::FunctionRef<void(int64_t, Cells)> take) const {
  ForEachCsvRow(text_, [&](int64_t row, Cells cells) {
    if (row < first_row_) return true;
    if (cells.size() > columns_.size()) {
      Refuse("row ", row, " has ", cells.size(), " cells, but the table has ", columns_.size(),
             " columns. A cell that holds the separator, ", Quoted({&text_.separator, 1}),
             ", needs quotes. --separator names another, and --header-row the header.");
    }
    take(row, cells);
    return true;
  });
}

// A short row costs its own length, however wide the table is.
void Table::ForEachRow(absl::FunctionRef<void(int64_t, Cells)> take) const {
  std::vector<absl::string_view> padded(columns_.size());
  ForEachWrittenRow([&](int64_t row, Cells cells) {
    if (cells.size() == padded.size()) return take(row, cells);
    std::ranges::copy(cells, padded.begin());
    take(row, padded);
    std::fill_n(padded.begin(), cells.size(), absl::string_view());
  });
}

double Table::Number(int64_t row, size_t column, absl::string_view cell) const {
  const CellNumber number = ParseNumber(cell);
  if (cell.empty()) Refuse(Place(row, column), " is empty. Fill it in, or delete the row.");
  if (!number) {
    Refuse(Place(row, column), " holds ", Shown(cell), ", which is not a number.",
           has_header_ || row > first_row_ ? "" : " If this row is the header, say --header-row.");
  }
  const char decimal = columns_[column].decimal;
  // Those who write a point between thousands separate their cells with semicolons.
  if (decimal == 0 && number.ambiguous() &&
      (text_.separator == ';' || absl::StrContains(cell, ','))) {
    Refuse(Place(row, column), " holds ", Shown(cell), ", which is ", number.with_point,
           " with --decimal point and ", number.with_comma,
           " with --decimal comma. The other cells do not settle it, so say which.");
  }
  if (decimal_ != 0 && std::isnan(decimal_ == ',' ? number.with_comma : number.with_point)) {
    Refuse(Place(row, column), " holds ", Shown(cell), ", which is no number with a decimal ",
           decimal_ == ',' ? "comma." : "point.");
  }
  return number.Preferring(decimal == ',');
}

std::string Table::Word(int64_t row, size_t column, absl::string_view cell) const {
  if (!cell.empty() && !ParseNumber(cell)) return Composed(cell);
  return absl::StrFormat("%.15g", Number(row, column, cell));
}

std::string Table::Place(int64_t row, size_t column) const {
  const std::string& name = columns_[column].name;
  return absl::StrCat("row ", row, ", column ", column + 1,
                      name.empty() ? "" : absl::StrCat(" (", Quoted(name), ")"));
}

}  // namespace flatgrad
