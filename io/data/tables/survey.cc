#include "io/data/tables/survey.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "io/data/tables/column_survey.h"
#include "io/data/tables/summaries.h"

namespace flatgrad {
namespace {

using Kind = SkippedRows::Kind;

constexpr size_t kMaxFooterRows = 100;

// Rows that may be a footer wait, and become samples only if a sample follows them.
class Surveyor {
 public:
  // `totals_row` is known to hold totals, or 0.
  Surveyor(const CsvText& text, const TableLayout& layout, int64_t totals_row)
      : separator_(text.separator),
        layout_(layout),
        totals_row_(totals_row),
        columns_(layout.names, layout.width) {
    ForEachCsvRow(text, [&](int64_t row, Cells cells) {
      Take(row, cells);
      return true;
    });
  }

  int64_t TotalsOnTop() const { return summaries_.TotalsOnTop(); }

  Survey Finish(char decimal) && {
    for (Waiting& each : waiting_) {
      each.rows.samples_above = survey_.samples;
      if (each.rows.kind != Kind::kEmpty) skipped_.push_back(each.rows);
    }
    Require(survey_.samples > 0, "it has a header, but no rows of data below it.");
    Survey survey = std::move(columns_).Finish(std::max(widest_, layout_.names.size()), decimal);
    survey.skipped = std::move(skipped_);
    return survey;
  }

 private:
  struct Waiting {
    SkippedRows rows;
    std::vector<std::string> cells;  // Only if it may yet be a sample.
  };

  void Take(int64_t row, Cells all) {
    if (row < layout_.first_row) return;
    const Cells cells = Written(all);
    if (cells.empty()) return Wait({Kind::kEmpty, row}, {});
    const bool follows_gap = row > std::exchange(last_row_, row) + 1 || !waiting_.empty();
    if (row == totals_row_) return Wait({Kind::kSummary, row}, {});
    if (row == layout_.units_row) return Wait({Kind::kUnits, row}, {});
    if (std::ranges::equal(cells, layout_.header_cells)) return Wait({Kind::kHeader, row}, {});
    ParseNumbers(cells, numbers_);
    const Summary summary =
        cells.size() > layout_.width ? Summary::kNo : summaries_.Judge(row, cells, numbers_);
    if (summary == Summary::kYes) return Wait({Kind::kSummary, row}, {});
    if (survey_.samples > 0 && footer_rows_ < kMaxFooterRows) {
      if (summary == Summary::kUnlessSamplesFollow) return Wait({Kind::kSummary, row}, all);
      if (IsNote(cells, follows_gap)) return Wait({Kind::kNote, row}, all);
    }
    if (!waiting_.empty()) EndWaiting();
    Add(row, all, numbers_);
  }

  static void ParseNumbers(Cells cells, std::vector<CellNumber>& numbers) {
    numbers.resize(cells.size());
    // Made in place: a copy would wait for the stores of its fields.
    for (size_t i = 0; i < cells.size(); ++i) new (&numbers[i]) CellNumber(ParseNumber(cells[i]));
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
        skipped_.push_back(each.rows);
        continue;
      }
      const std::vector<absl::string_view> cells(each.cells.begin(), each.cells.end());
      ParseNumbers(Written(cells), numbers);
      Add(each.rows.first, cells, numbers);
    }
    waiting_.clear();
    footer_rows_ = 0;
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
    narrowest_ = std::min(narrowest_, width);
    widest_ = std::max(widest_, width);
    for (size_t index = 0; index < width; ++index) {
      if (!numbers[index]) RequireNoRowsInside(row, index, all[index]);
    }
    columns_.Add(row, all, numbers);
  }

  // A quote that is not closed runs on to the next one in its column, over whole rows.
  void RequireNoRowsInside(int64_t row, size_t column, absl::string_view cell) const {
    const auto separators_in = [&](absl::string_view line) {
      return static_cast<size_t>(std::ranges::count(line, separator_));
    };
    const size_t separators = separators_in(cell);
    if (separators == 0) return;
    const size_t lines = std::max(std::ranges::count(cell, '\n'), std::ranges::count(cell, '\r'));
    if (lines == 0 || separators < lines * (layout_.named_width() - 1)) return;
    // The rest of the first row, and the start of the last. An address of two lines has neither.
    if (column + separators_in(cell.substr(0, cell.find_first_of("\r\n"))) + 1 <
            layout_.named_width() ||
        separators_in(cell.substr(cell.find_last_of("\r\n"))) < column) {
      return;
    }
    const std::vector<absl::string_view> pieces =
        absl::StrSplit(cell, absl::ByAnyChar(std::string{separator_, '\n', '\r'}));
    const auto is_number = [](auto piece) { return IsNumber(Trimmed(piece)); };
    Require(separator_ == ' ' || separators % lines != 0 ||
                (lines < 5 && std::ranges::none_of(pieces, is_number)),
            "row ", row, ", column ", column + 1, " opens a quote that takes in the next ",
            Counted(static_cast<int64_t>(lines), "row"), ". Close it, or delete it.");
  }

  const char separator_;
  const TableLayout& layout_;
  const int64_t totals_row_;
  ColumnSurvey columns_;
  const Survey& survey_ = columns_.survey();
  SummaryFinder summaries_{survey_, columns_.readings()};
  std::vector<SkippedRows> skipped_;
  std::vector<CellNumber> numbers_;  // Of the present row.
  std::vector<Waiting> waiting_;
  size_t footer_rows_ = 0;  // Among those.
  int64_t last_row_ = 0;
  size_t narrowest_ = SIZE_MAX;  // Of the samples.
  size_t widest_ = 0;
};

}  // namespace

Survey SurveyOf(const CsvText& text, const TableLayout& layout, char decimal) {
  Surveyor surveyor(text, layout, /*totals_row=*/0);
  const int64_t totals_row = surveyor.TotalsOnTop();
  return totals_row == 0 ? std::move(surveyor).Finish(decimal)
                         : Surveyor(text, layout, totals_row).Finish(decimal);
}

}  // namespace flatgrad
