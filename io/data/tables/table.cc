#include "io/data/tables/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "io/data/tables/column_survey.h"
#include "io/data/tables/dates.h"
#include "io/files/raw_tensor.h"

namespace flatgrad {
namespace {

std::string Shown(absl::string_view cell) {
  constexpr size_t kMostBytes = 60;
  return Quoted(cell.substr(0, kMostBytes)) + (cell.size() > kMostBytes ? "..." : "");
}

}  // namespace

Table::Table(InputFile file, const CsvOptions& options, absl::Span<const std::string> expected)
    : text_{std::move(file), options.encoding, options.separator},
      decimal_(options.decimal),
      date_order_(options.date_order) {
  RefuseStandIns(text_.file.Head().view);
  if (text_.separator == 0) text_.separator = FindSeparator(text_);
  layout_ = FindLayout(text_, options.header_row, expected);
  survey_ = SurveyOf(text_, layout_, decimal_);
}

// A short row costs its own length, however wide the table is. The cells past its end point
// nowhere.
void Table::ForEachRow(RowTaker take) const {
  std::vector<absl::string_view> padded(columns().size());
  auto skip = skipped().begin();
  int64_t taken = 0;
  ForEachWrittenRow([&](int64_t row, Cells all) {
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

void Table::SkipUnlabelled(absl::FunctionRef<bool(int64_t, Cells)> lacks_label) {
  const size_t width = columns().size();
  ColumnSurvey rest(layout_.names, width);
  std::vector<SkippedRows> skips;
  std::vector<CellNumber> numbers(width);
  ForEachRow([&](int64_t row, Cells cells) {
    if (!lacks_label(row, cells)) {
      for (size_t at = 0; at < width; ++at) {
        numbers[at] = Parsed(row, at, cells[at]);
        const double value = numbers[at].Preferring(columns()[at].decimal == ',');
        numbers[at].with_point = numbers[at].with_comma = value;
      }
      rest.Add(row, cells, numbers);
    } else if (!skips.empty() && skips.back().first + skips.back().count == row) {
      ++skips.back().count;
    } else {
      skips.push_back({SkippedRows::Kind::kUnlabelled, row, 1, rest.survey().samples});
    }
  });
  if (skips.empty()) return;
  Survey survey = std::move(rest).Finish(width, decimal_);
  Require(survey.samples > 0, "none of its rows has a label.");
  for (size_t at = 0; at < width; ++at) {  // The skipped rows still show how it is written.
    ColumnFacts& column = survey.columns[at];
    column.counts_rows = columns()[at].counts_rows;
    column.date_order = columns()[at].date_order;
    column.decimal = columns()[at].decimal;
  }
  std::ranges::merge(skipped(), skips, std::back_inserter(survey.skipped), {}, &SkippedRows::first,
                     &SkippedRows::first);
  survey_ = std::move(survey);
}

bool Table::IsGapInText(int64_t row, size_t column, absl::string_view cell) const {
  if (cell.data() == nullptr) {
    Refuse(Place(row, column), " is empty, and its row is short, so its cells may have shifted. ",
           "Give the row a separator for each cell, or delete it.");
  }
  return IsMissingNumber(cell);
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
  if (IsInMemory(cell)) return NumberInMemory(row, column).with_point;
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
  if (IsInMemory(cell)) return Text(row, column, cell);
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

DateOrder Table::OrderOfDates(size_t column) const {
  if (date_order_ != DateOrder::kUnknown) return date_order_;
  if (columns()[column].date_order != DateOrder::kUnknown) return columns()[column].date_order;
  DateOrder in_file = DateOrder::kUnknown;
  for (const ColumnFacts& other : columns()) {
    if (!other.holds_dates() || other.date_order == DateOrder::kUnknown) continue;
    if (in_file != DateOrder::kUnknown && in_file != other.date_order) return DateOrder::kUnknown;
    in_file = other.date_order;
  }
  return in_file;
}

double Table::Days(int64_t row, size_t column, absl::string_view cell, DateOrder order) const {
  const CellDate date = ParseDate(cell);
  if (date.day_first == date.month_first) return date.day_first;
  if (order == DateOrder::kUnknown && date.is_dotted) order = DateOrder::kDayFirst;
  const bool is_day_first = order == DateOrder::kDayFirst;
  const double days = is_day_first ? date.day_first : date.month_first;
  if (order != DateOrder::kUnknown && !std::isnan(days)) return days;
  Refuse(Place(row, column), " holds ", Shown(Text(row, column, cell)),
         !date ? ", which is not a date. Write it as 2024-01-31."
         : order == DateOrder::kUnknown
             ? ", which may start with the day or with the month. The other cells do not settle "
               "it, so say which with --dates day-first or month-first."
             : absl::StrCat(", but the column's dates have the ", is_day_first ? "day" : "month",
                            " first. Write them all in one order."));
}

std::string Table::Place(int64_t row, size_t column) const {
  const std::string& name = columns()[column].name;
  return absl::StrCat("row ", row, ", column ", column + 1,
                      name.empty() ? "" : absl::StrCat(" (", Quoted(name), ")"));
}

}  // namespace flatgrad
