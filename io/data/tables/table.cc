#include "io/data/tables/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "io/data/tables/cell.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

std::string Shown(absl::string_view cell) {
  constexpr size_t kMostBytes = 60;
  return Quoted(cell.substr(0, kMostBytes)) + (cell.size() > kMostBytes ? "..." : "");
}

}  // namespace

Table::Table(InputFile file, const CsvOptions& options, absl::Span<const std::string> expected)
    : text_{std::move(file), options.encoding, options.separator}, decimal_(options.decimal) {
  RefuseStandIns(text_.file.Head().view);
  if (text_.separator == 0) text_.separator = FindSeparator(text_);
  layout_ = FindLayout(text_, options.header_row, expected);
  survey_ = SurveyOf(text_, layout_, decimal_);
}

// A short row costs its own length, however wide the table is.
void Table::ForEachRow(absl::FunctionRef<void(int64_t, Cells)> take) const {
  std::vector<absl::string_view> padded(columns().size());
  auto skip = skipped().begin();
  int64_t taken = 0;
  ForEachCsvRow(text_, [&](int64_t row, Cells all) {
    while (skip != skipped().end() && skip->first + skip->count <= row) ++skip;
    if (row < layout_.first_row || (skip != skipped().end() && skip->first <= row)) return true;
    if (all.size() >= padded.size()) {
      take(row, all.first(padded.size()));
    } else {
      std::ranges::copy(all, padded.begin());
      take(row, padded);
      std::fill_n(padded.begin(), all.size(), absl::string_view());
    }
    return ++taken < rows();
  });
  Require(taken == rows(), "it changed while it was read.");
}

double Table::NumberOfText(int64_t row, size_t column, absl::string_view cell) const {
  if (cell.empty()) Refuse(Place(row, column), " is empty. Fill it in, or delete the row.");
  const std::optional<bool> truth = ParseTruth(cell);
  if (truth && columns()[column].numbers == 0) return *truth ? 1 : 0;
  Refuse(Place(row, column), " holds ", Shown(cell), ", which is not a number.",
         has_header() || row > layout_.first_row ? ""
                                                 : " If this row is the header, say --header-row.");
}

double Table::Number(int64_t row, size_t column, absl::string_view cell) const {
  const CellNumber number = ParseNumber(cell);
  if (!number) return NumberOfText(row, column, cell);
  const ColumnFacts& facts = columns()[column];
  // A currency's sign may be left out, but 12 among percentages could be 12% or 1200%.
  if (!facts.unit.empty() && number.unit != facts.unit &&
      (!number.unit.empty() || (facts.unit == "%" && number.Preferring(/*comma=*/false) != 0))) {
    Refuse(Place(row, column), " holds ", Shown(cell), ", but row ", facts.unit_row, " is in ",
           facts.unit, ". Write the whole column in one unit.");
  }
  const char decimal = facts.decimal;
  // Those who write a point between thousands separate their cells with semicolons, and "$1,234"
  // between commas is no price in tenths of a cent.
  const bool is_price = text_.separator == ',' && !facts.unit.empty() && facts.unit != "%";
  if (decimal == 0 && number.ambiguous() && !is_price &&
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
  if (cell.empty()) NumberOfText(row, column, cell);
  const CellNumber number = ParseNumber(cell);
  const bool is_code = cell.size() > 1 && cell[0] == '0' && absl::ascii_isdigit(cell[1]);
  // Among words, "2-" is a grade and "(2)" an item.
  const bool is_doubtful = number.ambiguous() || cell.back() == '-' || cell.back() == ')';
  if (!number || is_code || !number.unit.empty() || (is_doubtful && columns()[column].words > 0)) {
    return Composed(cell);
  }
  const double value = Number(row, column, cell);
  if (value != std::trunc(value) || std::abs(value) >= kMostExactWhole) return Composed(cell);
  return absl::StrCat(static_cast<int64_t>(value));
}

std::string Table::Place(int64_t row, size_t column) const {
  const std::string& name = columns()[column].name;
  return absl::StrCat("row ", row, ", column ", column + 1,
                      name.empty() ? "" : absl::StrCat(" (", Quoted(name), ")"));
}

}  // namespace flatgrad
