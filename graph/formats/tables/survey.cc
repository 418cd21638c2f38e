#include "flatgrad/graph/formats/tables/survey.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad {
namespace {

using Kind = SkippedRows::Kind;

constexpr size_t kMaxFooterRows = 100;
constexpr absl::string_view kTotals[] = {"total", "totals", "grand total"};
// These may also be a class, so the row's numbers must bear them out.
constexpr absl::string_view kSummaries[] = {"sum", "mean", "average", "avg"};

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

struct Readings {
  Reading with_point;
  Reading with_comma;
  Marks marks;
  double last = 0;

  void Add(const CellNumber& number) {
    with_point.Add(last = number.Preferring(/*comma=*/false));
    with_comma.Add(number.Preferring(/*comma=*/true));
    marks.point |= std::isnan(number.with_comma);
    marks.comma |= std::isnan(number.with_point);
  }

  // Whether `test` holds for the number and those above it, with either mark.
  bool Either(const CellNumber& number, bool (*test)(double, const Moments&)) const {
    return test(number.with_point, with_point.moments) ||
           test(number.with_comma, with_comma.moments);
  }
};

// A spreadsheet adds up its numbers, and shows them rounded.
bool IsSum(double number, const Moments& above) {
  return std::abs(number - above.sum()) <= 1e-3 * std::abs(number);
}

// Unlike the only 1 among zeros, or the next number of a constant column.
bool IsTellingSum(double number, const Moments& above) {
  const double mean = above.mean();
  return IsSum(number, above) &&
         number * number > 2 * above.count() * (above.variance() + mean * mean);
}

bool IsSumOrMean(double number, const Moments& above) {
  return IsSum(number, above) || std::abs(number - above.mean()) <= 1e-2 * std::abs(number);
}

bool IsAmong(absl::string_view word, absl::Span<const absl::string_view> words) {
  return std::ranges::any_of(words, [&](auto each) { return absl::EqualsIgnoreCase(word, each); });
}

// Rows that may be a footer wait, and become samples only if a sample follows them.
class Surveyor {
 public:
  Surveyor(const CsvText& text, const TableLayout& layout)
      : separator_(text.separator), layout_(layout), readings_(layout.width) {
    survey_.columns.resize(layout.width);
    for (size_t column = 0; column < layout.names.size(); ++column) {
      survey_.columns[column].name = layout.names[column];
    }
  }

  void Take(int64_t row, Cells all) {
    if (row < layout_.first_row) return;
    const Cells cells = Written(all);
    if (cells.empty()) return Wait({Kind::kEmpty, row}, {});
    const bool follows_gap = row > std::exchange(last_row_, row) + 1 || !waiting_.empty();
    if (row == layout_.units_row) return Wait({Kind::kUnits, row}, {});
    if (std::ranges::equal(cells, layout_.header_cells)) return Wait({Kind::kHeader, row}, {});
    ParseNumbers(cells, numbers_);
    if (survey_.samples > 0 && footer_rows_ < kMaxFooterRows) {
      if (IsSummary(cells)) return Wait({Kind::kSummary, row}, all);
      if (IsNote(cells, follows_gap)) return Wait({Kind::kNote, row}, all);
    }
    if (!waiting_.empty()) EndWaiting();
    Add(row, all, numbers_);
  }

  Survey Finish(char decimal) && {
    for (Waiting& each : waiting_) {
      each.rows.samples_above = survey_.samples;
      if (each.rows.kind != Kind::kEmpty) survey_.skipped.push_back(each.rows);
    }
    Require(survey_.samples > 0, "it has a header, but no rows of data below it.");
    std::vector<ColumnFacts>& columns = survey_.columns;
    columns.resize(std::max(widest_, layout_.names.size()));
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

 private:
  struct Waiting {
    SkippedRows rows;
    std::vector<std::string> cells;  // Only if it may yet be a sample.
  };

  static void ParseNumbers(Cells cells, std::vector<CellNumber>& numbers) {
    numbers.resize(cells.size());
    std::ranges::transform(cells, numbers.begin(), ParseNumber);
  }

  void Wait(const SkippedRows& rows, Cells cells) {
    footer_rows_ += cells.empty() ? 0 : 1;
    SkippedRows* last = waiting_.empty() ? nullptr : &waiting_.back().rows;
    if (last != nullptr && rows.kind == Kind::kEmpty && last->kind == Kind::kEmpty &&
        last->first + last->count == rows.first) {
      ++last->count;
      return;
    }
    waiting_.push_back({rows, {cells.begin(), cells.end()}});
  }

  void EndWaiting() {
    std::vector<CellNumber> numbers;
    for (Waiting& each : waiting_) {
      each.rows.samples_above = survey_.samples;
      if (each.cells.empty()) {
        survey_.skipped.push_back(each.rows);
        continue;
      }
      const std::vector<absl::string_view> cells(each.cells.begin(), each.cells.end());
      ParseNumbers(Written(cells), numbers);
      Add(each.rows.first, cells, numbers);
    }
    waiting_.clear();
    footer_rows_ = 0;
  }

  // How many of the row's numbers pass `test`, or 0 if any fails `each`.
  int64_t CountSummaries(bool (*each)(double, const Moments&),
                         bool (*test)(double, const Moments&)) const {
    int64_t count = 0;
    for (size_t column = 0; column < numbers_.size(); ++column) {
      if (!numbers_[column]) continue;
      if (!readings_[column].Either(numbers_[column], each)) return 0;
      count += readings_[column].Either(numbers_[column], test) ? 1 : 0;
    }
    return count;
  }

  // By its numbers, whatever the language, or by a first word that no other row starts with.
  bool IsSummary(Cells cells) {
    if (cells.size() > layout_.width) return false;
    const int64_t samples = survey_.samples;
    if (samples >= 4 && CountSummaries(IsSum, IsTellingSum) >= (samples >= 20 ? 1 : 2)) return true;
    const size_t first = std::ranges::find_if_not(cells, &absl::string_view::empty) - cells.begin();
    if (numbers_[first]) return false;
    const absl::string_view word = absl::StripSuffix(cells[first], ":");
    const bool says_total = IsAmong(word, kTotals);
    if (!says_total && !IsAmong(word, kSummaries)) return false;
    if (!first_words_.insert(absl::AsciiStrToLower(word)).second) return false;
    return says_total || survey_.columns[first].words == 0 ||
           CountSummaries(IsSumOrMean, IsSumOrMean) > 0;
  }

  // One cell of text or, below a gap, a line of text that its commas do not cut like a sample.
  bool IsNote(Cells cells, bool follows_gap) const {
    if (cells.size() >= narrowest_ && cells.size() <= layout_.width) return false;
    if (IsMissing(cells[0]) || numbers_[0]) return false;
    if (cells.size() == 1) return true;
    const bool lacks_numbers = std::ranges::none_of(numbers_, &CellNumber::operator bool) &&
                               std::ranges::any_of(survey_.columns, &ColumnFacts::numbers);
    return follows_gap &&
           (lacks_numbers || survey_.columns[0].words == 0 || absl::StrContains(cells[0], ':'));
  }

  void Add(int64_t row, Cells all, absl::Span<const CellNumber> numbers) {
    const size_t width = numbers.size();
    // A column may have no name, but a row that is longer than the header has shifted.
    if (width > (all.size() > layout_.width ? layout_.named_width() : layout_.width)) {
      Refuse("row ", row, " has ", width, " cells, but the table has ", layout_.named_width(),
             " columns. A cell that holds the separator, ", Quoted({&separator_, 1}),
             ", needs quotes. --separator names another, and --header-row the header.");
    }
    ++survey_.samples;
    narrowest_ = std::min(narrowest_, width);
    widest_ = std::max(widest_, width);
    for (size_t index = 0; index < width; ++index) {
      ColumnFacts& column = survey_.columns[index];
      const CellNumber& number = numbers[index];
      if (!number) {
        if (IsMissing(all[index])) continue;
        ++column.words;
        RequireNoRowsInside(row, index, all[index]);
        continue;
      }
      column.counts_rows &= column.numbers++ == 0 || number.with_point == readings_[index].last + 1;
      column.has_zero |= number.with_point == 0;
      if (!number.unit.empty() && column.unit.empty()) {
        std::tie(column.unit, column.unit_row) = std::pair(number.unit, row);
      }
      readings_[index].Add(number);
    }
  }

  // A quote that is not closed runs on to the next one in its column, over whole rows.
  void RequireNoRowsInside(int64_t row, size_t column, absl::string_view cell) const {
    const auto separators = static_cast<size_t>(std::ranges::count(cell, separator_));
    if (separators == 0) return;
    const size_t lines = std::max(std::ranges::count(cell, '\n'), std::ranges::count(cell, '\r'));
    if (lines == 0 || separators < lines * (layout_.named_width() - 1)) return;
    const std::vector<absl::string_view> pieces =
        absl::StrSplit(cell, absl::ByAnyChar(std::string{separator_, '\n', '\r'}));
    const auto is_number = [](auto piece) {
      return static_cast<bool>(ParseNumber(Trimmed(piece)));
    };
    Require(separator_ == ' ' || separators % lines != 0 ||
                (lines < 5 && std::ranges::none_of(pieces, is_number)),
            "row ", row, ", column ", column + 1, " opens a quote that takes in the next ", lines,
            lines == 1 ? " row" : " rows", ". Close it, or delete it.");
  }

  const char separator_;
  const TableLayout& layout_;
  Survey survey_;
  std::vector<Readings> readings_;
  std::vector<CellNumber> numbers_;  // Of the present row.
  std::vector<Waiting> waiting_;
  size_t footer_rows_ = 0;             // Among those.
  std::set<std::string> first_words_;  // Those of kTotals and kSummaries that started a row.
  int64_t last_row_ = 0;
  size_t narrowest_ = SIZE_MAX;  // Of the samples.
  size_t widest_ = 0;
};

}  // namespace

Survey SurveyOf(const CsvText& text, const TableLayout& layout, char decimal) {
  Surveyor surveyor(text, layout);
  ForEachCsvRow(text, [&](int64_t row, Cells cells) {
    surveyor.Take(row, cells);
    return true;
  });
  return std::move(surveyor).Finish(decimal);
}

}  // namespace flatgrad
