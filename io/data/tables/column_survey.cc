#include "io/data/tables/column_survey.h"

#include "io/data/tables/dates.h"

namespace flatgrad {
namespace {

void AddWord(absl::string_view cell, ColumnFacts& column) {
  // A column of other words soon stops being tried for dates.
  constexpr int64_t kPatience = 16;
  if (column.words++ > 2 * column.dates + kPatience) return;
  const CellDate date = ParseDate(cell);
  if (!date) return;
  ++column.dates;
  if (column.date_order == DateOrder::kUnknown) column.date_order = date.SoleOrder();
}

}  // namespace

ColumnSurvey::ColumnSurvey(absl::Span<const std::string> names, size_t width) : readings_(width) {
  survey_.columns.resize(width);
  for (size_t column = 0; column < names.size(); ++column) {
    survey_.columns[column].name = names[column];
  }
}

void ColumnSurvey::Add(int64_t row, Cells cells, absl::Span<const CellNumber> numbers) {
  ++survey_.samples;
  for (size_t index = 0; index < numbers.size(); ++index) {
    ColumnFacts& column = survey_.columns[index];
    const CellNumber& number = numbers[index];
    if (!number) {
      if (!IsMissing(cells[index])) AddWord(cells[index], column);
      continue;
    }
    column.counts_rows &= column.numbers++ == 0 || number.with_point == readings_[index].last + 1;
    column.zeros += number.with_point == 0 ? 1 : 0;
    column.ones += number.with_point == 1 ? 1 : 0;
    if (!number.unit.empty() && column.unit.empty()) {
      std::tie(column.unit, column.unit_row) = std::pair(number.unit, row);
    }
    readings_[index].Add(number);
  }
}

Survey ColumnSurvey::Finish(size_t width, char decimal) && {
  std::vector<ColumnFacts>& columns = survey_.columns;
  columns.resize(width);
  Marks in_file;
  for (size_t index = 0; index < columns.size(); ++index) {
    if (columns[index].holds_words()) continue;
    in_file.point |= readings_[index].marks.point;
    in_file.comma |= readings_[index].marks.comma;
  }
  for (size_t index = 0; index < columns.size(); ++index) {
    ColumnFacts& column = columns[index];
    const Readings& both = readings_[index];
    const Marks& marks = both.marks.point || both.marks.comma ? both.marks : in_file;
    column.decimal = decimal != 0 ? decimal : marks.Sole();
    const Reading& reading = column.decimal == ',' ? both.with_comma : both.with_point;
    column.is_whole = reading.is_whole;
    column.moments = reading.moments;
    column.counts_rows = column.counts_rows && column.numbers == survey_.samples;
  }
  return std::move(survey_);
}

}  // namespace flatgrad
