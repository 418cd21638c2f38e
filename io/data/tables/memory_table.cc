// The part of a Table that reads columns in memory.
#include <charconv>

#include "base/refusal.h"
#include "io/data/tables/column_survey.h"
#include "io/data/tables/table.h"

namespace flatgrad {
namespace {

int64_t RowsOf(const MemoryColumn& column) {
  return column.values || !column.texts ? column.values.size() : std::ssize(*column.texts);
}

void RequireSound(const MemoryColumn& column, const MemoryColumn& first) {
  Require(RowsOf(column) == RowsOf(first), "column ", Quoted(column.name), " has ", RowsOf(column),
          " rows, but column ", Quoted(first.name), " has ", RowsOf(first), ".");
  if (!column.texts || !column.values) return;
  const int64_t last = std::ranges::max(absl::Span(column.values.data<int64_t>(), RowsOf(column)));
  Require(last < std::ssize(*column.texts), "column ", Quoted(column.name), " has the code ", last,
          ", but only ", column.texts->size(), " texts.");
}

}  // namespace

Table::Table(std::vector<MemoryColumn> columns, const CsvOptions& options)
    : memory_(std::move(columns)), decimal_(options.decimal), date_order_(options.date_order) {
  Require(!memory_.empty() && RowsOf(memory_[0]) > 0, "it has no rows.");
  for (const MemoryColumn& column : memory_) {
    RequireSound(column, memory_[0]);
    layout_.names.push_back(Composed(Trimmed(column.name)));
  }
  ColumnSurvey survey(layout_.names, memory_.size());
  std::vector<CellNumber> numbers(memory_.size());
  ForEachWrittenRow([&](int64_t row, Cells cells) {
    for (size_t at = 0; at < cells.size(); ++at) numbers[at] = Parsed(row, at, cells[at]);
    survey.Add(row, cells, numbers);
    return true;
  });
  survey_ = std::move(survey).Finish(memory_.size(), decimal_);
}

void Table::ForEachWrittenRow(absl::FunctionRef<bool(int64_t, Cells)> take) const {
  if (memory_.empty()) return ForEachCsvRow(text_, take);
  std::vector<absl::string_view> cells(memory_.size());
  const int64_t rows = RowsOf(memory_[0]);
  for (int64_t row = 1; row <= rows; ++row) {
    for (size_t column = 0; column < cells.size(); ++column) {
      cells[column] = CellInMemory(row, column);
    }
    if (!take(row, cells)) return;
  }
}

absl::string_view Table::CellInMemory(int64_t row, size_t column) const {
  const auto& [name, values, texts] = memory_[column];
  if (texts) {
    const int64_t place = values ? values.data<int64_t>()[row - 1] : row - 1;
    return place < 0 ? "" : Trimmed((*texts)[place]);
  }
  if (values.dtype() != kFloat64 || std::isfinite(values.data<double>()[row - 1])) return kInMemory;
  const double value = values.data<double>()[row - 1];
  return std::isnan(value) ? "" : value > 0 ? "inf" : "-inf";
}

std::string Table::Text(int64_t row, size_t column, absl::string_view cell) const {
  if (!IsInMemory(cell)) return std::string(cell);
  const Tensor& values = memory_[column].values;
  if (values.dtype() == kInt64) return absl::StrCat(values.data<int64_t>()[row - 1]);
  const double value = values.data<double>()[row - 1];
  if (value == std::trunc(value) && std::abs(value) < kMostExactWhole) {
    return absl::StrCat(static_cast<int64_t>(value));
  }
  char text[32];
  return {text, std::to_chars(text, std::end(text), value).ptr};
}

}  // namespace flatgrad
