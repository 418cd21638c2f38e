#include "io/data/tables/dates.h"

#include <algorithm>
#include <chrono>
#include <numbers>

#include "absl/container/inlined_vector.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"

namespace flatgrad {
namespace {

constexpr size_t kMaxDateBytes = 64;
constexpr absl::string_view kMonths[] = {"january",   "february", "march",    "april",
                                         "may",       "june",     "july",     "august",
                                         "september", "october",  "november", "december"};
constexpr absl::string_view kWeekdays[] = {"monday", "tuesday",  "wednesday", "thursday",
                                           "friday", "saturday", "sunday"};

struct DigitRun {
  int value = 0;
  size_t count = 0;
};

DigitRun ConsumeDigits(absl::string_view& text, size_t most) {
  DigitRun digits;
  for (; digits.count < most && !text.empty() && absl::ascii_isdigit(text[0]); ++digits.count) {
    digits.value = 10 * digits.value + (text[0] - '0');
    text.remove_prefix(1);
  }
  return digits;
}

// Also passes the spaces after it.
bool ConsumeWord(absl::string_view& text, absl::string_view word) {
  if (!absl::StartsWithIgnoreCase(text, word)) return false;
  text = absl::StripLeadingAsciiWhitespace(text.substr(word.size()));
  return true;
}

// The place, from 1, of the name that the next three or more letters start; or 0.
int ConsumeName(absl::string_view& text, absl::Span<const absl::string_view> names) {
  const absl::string_view word =
      text.substr(0, std::ranges::find_if_not(text, absl::ascii_isalpha) - text.begin());
  for (size_t place = 0; place < names.size() && word.size() >= 3; ++place) {
    if (!absl::StartsWithIgnoreCase(names[place], word)) continue;
    text.remove_prefix(word.size());
    return static_cast<int>(place) + 1;
  }
  return 0;
}

// The minutes by which a zone is ahead of UTC, or NaN.
double ParseZone(absl::string_view text) {
  for (const char* name : {"utc", "gmt", "z"}) ConsumeWord(text, name);
  if (text.empty()) return 0;
  const int sign = absl::ConsumePrefix(&text, "-") ? -1 : 1;
  if (sign > 0 && !absl::ConsumePrefix(&text, "+")) return NAN;
  const DigitRun hours = ConsumeDigits(text, 2);
  absl::ConsumePrefix(&text, ":");
  const DigitRun minutes = ConsumeDigits(text, 2);
  if (hours.count == 0 || !text.empty()) return NAN;
  return sign * (60 * hours.value + minutes.value);
}

// As a part of a day, or NaN.
double ParseTime(absl::string_view text) {
  DigitRun hours = ConsumeDigits(text, 2);
  if (hours.count == 0 || !absl::ConsumePrefix(&text, ":")) return NAN;
  const DigitRun minutes = ConsumeDigits(text, 2);
  double seconds = absl::ConsumePrefix(&text, ":") ? ConsumeDigits(text, 2).value : 0;
  if (absl::ConsumePrefix(&text, ".") || absl::ConsumePrefix(&text, ",")) {
    const DigitRun fraction = ConsumeDigits(text, 9);
    seconds += fraction.value / std::pow(10.0, static_cast<double>(fraction.count));
  }
  absl::ConsumePrefix(&text, "\u202F");  // Browsers and macOS put this narrow space before "PM".
  text = absl::StripLeadingAsciiWhitespace(text);
  const bool is_after_noon = ConsumeWord(text, "pm");
  if (is_after_noon || ConsumeWord(text, "am")) {
    if (hours.value > 12) return NAN;
    hours.value = hours.value % 12 + (is_after_noon ? 12 : 0);
  }
  if (hours.value > 24 || minutes.count != 2 || minutes.value > 59 || seconds >= 61) return NAN;
  return (60 * hours.value + minutes.value - ParseZone(text) + seconds / 60) / (24 * 60);
}

double DaysOf(DigitRun year, int month, DigitRun day) {
  if ((year.count != 2 && year.count != 4) || day.count > 2 || month > 12) return NAN;
  // As in POSIX, two digits are a year from 1969 to 2068.
  if (year.count == 2) year.value += year.value < 69 ? 2000 : 1900;
  const auto date = std::chrono::year(year.value) / month / day.value;
  if (!date.ok()) return NAN;
  return static_cast<double>(std::chrono::sys_days(date).time_since_epoch().count());
}

bool PartsADate(char byte) { return byte == ' ' || (byte >= ',' && byte <= '/'); }  // ",-./"

CellDate Certain(double days) { return {days, days}; }

CellDate ParseDay(absl::string_view text) {
  absl::InlinedVector<DigitRun, 3> numbers;
  int month = 0;
  char mark = 0;  // After the first number.
  ConsumeName(text, kWeekdays);
  for (;;) {
    while (!text.empty() && PartsADate(text[0])) text.remove_prefix(1);
    if (text.empty()) break;
    if (!absl::ascii_isdigit(text[0])) {
      if (month != 0) return {};
      month = ConsumeName(text, kMonths);
      if (month == 0) return {};
      continue;
    }
    if (numbers.size() == 3) return {};
    numbers.push_back(ConsumeDigits(text, 4));
    if (!text.empty() && absl::ascii_isdigit(text[0])) return {};
    if (numbers.size() == 1 && !text.empty()) mark = text[0];
    if (text.empty() || PartsADate(text[0])) continue;
    for (const char* ordinal : {"st", "nd", "rd", "th"}) absl::ConsumePrefix(&text, ordinal);
  }
  constexpr DigitRun kFirst = {1, 1};
  if (numbers.empty()) return {};
  const DigitRun a = numbers[0];
  const DigitRun z = numbers.back();
  if (month != 0) {
    if (numbers.size() == 1) return a.count == 4 ? Certain(DaysOf(a, month, kFirst)) : CellDate();
    if (numbers.size() == 3) return {};
    return Certain(a.count == 4 ? DaysOf(a, month, z) : DaysOf(z, month, a));
  }
  if (numbers.size() == 2 && mark == '-' && a.value >= 1800 && a.value <= 2200 && z.count == 2) {
    return Certain(DaysOf(a, z.value, kFirst));
  }
  if (numbers.size() != 3 || !absl::StrContains("-./", mark)) return {};
  const DigitRun b = numbers[1];
  if (a.count == 4) return Certain(DaysOf(a, b.value, z));
  return {DaysOf(z, b.value, a), DaysOf(z, a.value, b), mark == '.'};
}

}  // namespace

CellDate ParseDate(absl::string_view cell) {
  if (cell.size() > kMaxDateBytes) return {};
  const size_t colon = cell.find(':');
  if (colon == absl::string_view::npos) return ParseDay(cell);
  const size_t gap = cell.find_last_of(" T", colon);
  if (gap == absl::string_view::npos) return {};
  CellDate date = ParseDay(cell.substr(0, gap));
  const double time = ParseTime(cell.substr(gap + 1));
  date.day_first += time;
  date.month_first += time;
  return date;
}

double PartOfDate(double days, CellPart part) {
  using enum CellPart;
  if (part == kDays) return days;
  constexpr double kDaysInAYear = 365.2425;
  double turns = days;
  if (part == kYearSine || part == kYearCosine) turns /= kDaysInAYear;
  if (part == kWeekSine || part == kWeekCosine) turns = std::floor(days) / 7;
  const double angle = 2 * std::numbers::pi * (turns - std::floor(turns));
  return part == kYearSine || part == kWeekSine || part == kDaySine ? std::sin(angle)
                                                                    : std::cos(angle);
}

}  // namespace flatgrad
