#include "io/data/tables/summaries.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace flatgrad {
namespace {

// Any of these may also be a name or a class, so the rest of the row must bear it out.
constexpr absl::string_view kTotals[] = {"total", "totals", "grand total"};
constexpr absl::string_view kSumsAndMeans[] = {"sum", "mean", "average", "avg"};
constexpr absl::string_view kOtherStatistics[] = {
    "count", "median", "min", "minimum", "max", "maximum", "sd", "std", "stdev", "variance"};

bool IsAmong(absl::string_view word, absl::Span<const absl::string_view> words) {
  word = absl::StripSuffix(word, ":");
  return std::ranges::any_of(words, [&](auto each) {
    return word.size() == each.size() && absl::EqualsIgnoreCase(word, each);
  });
}

// Also as "Subtotal" and "North Total" do.
bool SaysTotal(absl::string_view word) {
  const auto lower = [](char letter) { return letter | 0x20; };
  return !std::ranges::search(word, kTotals[0], {}, lower).empty();
}

// A spreadsheet adds up its numbers, and shows them rounded.
bool IsShownAs(double number, double sum) {
  return std::abs(number - sum) <= 1e-3 * std::abs(number);
}

bool IsSum(double number, const Moments& above) { return IsShownAs(number, above.sum()); }

// Unlike the only 1 among zeros, or the next number of a constant column.
bool IsTellingSum(double number, const Moments& above) {
  const double mean = above.mean();
  return IsSum(number, above) &&
         number * number > 2 * above.count() * (above.variance() + mean * mean);
}

bool IsSumOrMean(double number, const Moments& above) {
  return IsSum(number, above) || std::abs(number - above.mean()) <= 1e-2 * std::abs(number);
}

bool IsUsual(double number, const Moments& above) {
  return std::abs(number - above.mean()) <= 3 * std::sqrt(above.variance()) &&
         (number == 0 || !IsSum(number, above));
}

// As a weighted mean is, such as the rate of all regions together.
bool IsCentral(double number, const Moments& above) {
  return std::abs(number - above.mean()) <= std::sqrt(above.variance()) / 2;
}

}  // namespace

Summary SummaryFinder::Judge(int64_t row, Cells cells, Numbers numbers) {
  const int64_t samples = survey_.samples;
  const size_t first = std::ranges::find_if_not(cells, &absl::string_view::empty) - cells.begin();
  const absl::string_view word = numbers[first] ? "" : cells[first];
  const bool says_total = SaysTotal(word);
  const bool says_summary =
      (says_total || IsAmong(word, kSumsAndMeans) || IsAmong(word, kOtherStatistics)) &&
      !used_.contains(absl::AsciiStrToLower(word));
  if (says_summary && says_total) {
    if (samples == 0) {
      top_row_ = row;
      top_numbers_.assign(numbers.begin(), numbers.end());
    }
    if (AddUp(numbers, subtotalled_, samples - samples_subtotalled_)) {
      subtotalled_ = Sums();
      samples_at_summary_ = samples_subtotalled_ = samples;
      return Summary::kYes;
    }
  }
  if (says_summary) used_.insert(absl::AsciiStrToLower(word));
  // Numbers alone tell totals in any language.
  const bool holds_sums = samples >= 4 && All(numbers, IsSum) &&
                          Count(numbers, IsTellingSum) >= (samples >= 20 ? 1 : 2);
  if (!holds_sums && !(says_summary && samples > 0 && IsNamedLikeAFooter(cells, first, numbers))) {
    return Summary::kNo;
  }
  samples_at_summary_ = samples;
  return Summary::kUnlessSamplesFollow;
}

int64_t SummaryFinder::TotalsOnTop() const {
  return AddUp(top_numbers_, top_numbers_, survey_.samples - 1) ? top_row_ : 0;
}

std::vector<CellNumber> SummaryFinder::Sums() const {
  std::vector<CellNumber> sums;
  sums.reserve(readings_.size());
  for (const Readings& both : readings_) {
    sums.push_back({both.with_point.moments.sum(), both.with_comma.moments.sum()});
  }
  return sums;
}

// Whether they are the sums of the last `rows` samples, above which the sums were `before`. Some
// may be rates, which do not add up.
bool SummaryFinder::AddUp(Numbers numbers, Numbers before, int64_t rows) const {
  const std::vector<CellNumber> sums = Sums();
  int64_t matches = 0;
  int64_t others = 0;
  for (size_t column = 0; column < numbers.size(); ++column) {
    const CellNumber& number = numbers[column];
    if (!number || number.Preferring(/*comma=*/false) == 0) continue;
    const CellNumber start = column < before.size() ? before[column] : CellNumber{0, 0};
    const bool is_sum = IsShownAs(number.with_point, sums[column].with_point - start.with_point) ||
                        IsShownAs(number.with_comma, sums[column].with_comma - start.with_comma);
    ++(is_sum ? matches : others);
  }
  constexpr int64_t kBeyondChance = 4;  // Numbers that were added.
  return matches >= others && matches * rows >= kBeyondChance;
}

int64_t SummaryFinder::Count(Numbers numbers, Test test) const {
  int64_t count = 0;
  for (size_t column = 0; column < numbers.size(); ++column) {
    count += numbers[column] && readings_[column].Either(numbers[column], test) ? 1 : 0;
  }
  return count;
}

bool SummaryFinder::All(Numbers numbers, Test test) const {
  for (size_t column = 0; column < numbers.size(); ++column) {
    if (numbers[column] && !readings_[column].Either(numbers[column], test)) return false;
  }
  return true;
}

// It fills the columns that every sample does, with numbers like theirs.
bool SummaryFinder::LooksLikeASample(Cells cells, Numbers numbers) const {
  for (size_t index = 0; index < survey_.columns.size(); ++index) {
    const ColumnFacts& column = survey_.columns[index];
    const bool is_missing = index >= cells.size() || IsMissing(cells[index]);
    if (is_missing && column.numbers + column.words == survey_.samples) return false;
  }
  return All(numbers, IsUsual) && !All(numbers, IsCentral);
}

bool SummaryFinder::IsNamedLikeAFooter(Cells cells, size_t first, Numbers numbers) const {
  const bool stands_among_numbers = survey_.columns[first].words == 0;
  if (stands_among_numbers || samples_at_summary_ == survey_.samples) return true;
  if (IsAmong(cells[first], kTotals)) return !LooksLikeASample(cells, numbers);
  return IsAmong(cells[first], kSumsAndMeans) && All(numbers, IsSumOrMean) &&
         Count(numbers, IsSumOrMean) > 0;
}

}  // namespace flatgrad
