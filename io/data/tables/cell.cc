#include "io/data/tables/cell.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"

namespace flatgrad {
namespace {

constexpr size_t kMaxNumberBytes = 128;
constexpr absl::string_view kNoBreakSpace = "\u00A0";
constexpr absl::string_view kGroupMarks[] = {" ", kNoBreakSpace, "\u202F", "\u2009", "'", "\u2019"};
constexpr absl::string_view kMinusSigns[] = {"-", "\u2212", "\u2013"};
constexpr absl::string_view kCurrencySigns[] = {"$",      "\u20AC", "\u00A3", "\u00A5", "\u20B9",
                                                "\u20A9", "\u20BD", "\u20BA", "\u20AA", "\uFFE5",
                                                "\u20AB", "\u20B1", "\u20B4", "\u20A6", "\u0E3F"};
constexpr absl::string_view kPercentSign[] = {"%"};
constexpr absl::string_view kPadding[] = {kNoBreakSpace, "\u200B", "\u3000", "\uFEFF"};

// But for the escape that starts a terminal's colour, which is no padding.
bool IsBlank(unsigned char byte) { return byte <= ' ' && byte != '\x1B'; }

double ParsePlain(absl::string_view text) {
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  return error == std::errc() && end == text.end() && std::isfinite(value) ? value : NAN;
}

// Removes one of `signs` from either end, and returns it, or else "".
absl::string_view ConsumeSign(absl::string_view& text, absl::Span<const absl::string_view> signs) {
  for (const absl::string_view sign : signs) {
    if (!absl::ConsumePrefix(&text, sign) && !absl::ConsumeSuffix(&text, sign)) continue;
    text = Trimmed(text);
    return sign;
  }
  return "";
}

bool ConsumeGroupMark(absl::string_view& text, absl::Span<const absl::string_view> marks) {
  return std::ranges::any_of(marks, [&](auto mark) { return absl::ConsumePrefix(&text, mark); });
}

// An unsigned number whose whole part may come in groups of three.
double ParseGrouped(absl::string_view text, char decimal) {
  char plain[kMaxNumberBytes];
  char* end = plain;
  const auto take_digits = [&] {
    const size_t count = std::ranges::find_if_not(text, absl::ascii_isdigit) - text.begin();
    end = std::copy_n(text.begin(), count, end);
    text.remove_prefix(count);
    return count;
  };
  const size_t first = take_digits();
  // One number has one kind of mark, so the comma of "1 234,567" is the decimal one.
  const absl::string_view other[] = {decimal == '.' ? "," : "."};
  const auto marks = absl::StartsWith(text, other[0]) ? absl::MakeConstSpan(other) : kGroupMarks;
  while (ConsumeGroupMark(text, marks)) {
    if (first == 0 || first > 3 || plain[0] == '0' || take_digits() != 3) return NAN;
  }
  if (first == 0 && (text.empty() || text[0] != decimal)) return NAN;
  end = std::ranges::replace_copy(text, end, decimal, '.').out;
  return ParsePlain({plain, static_cast<size_t>(end - plain)});
}

CellNumber ParseDecorated(absl::string_view text) {
  absl::string_view unit = ConsumeSign(text, kCurrencySigns);
  // Spreadsheets' accounting formats write 0 as "$ -", and -5 as "$ (5)".
  if (!unit.empty() && text == "-") return {0, 0, unit};
  const bool in_brackets = absl::StartsWith(text, "(") && absl::EndsWith(text, ")");
  if (in_brackets) text = Trimmed(text.substr(1, text.size() - 2));
  if (in_brackets && unit.empty()) unit = ConsumeSign(text, kCurrencySigns);
  const bool has_minus =
      !absl::ConsumePrefix(&text, "+") && !ConsumeSign(text, kMinusSigns).empty();
  if (unit.empty()) unit = ConsumeSign(text, kCurrencySigns);
  if (unit.empty()) unit = ConsumeSign(text, kPercentSign);
  const double divisor = (unit == "%" ? 100 : 1) * (in_brackets || has_minus ? -1 : 1);
  return {ParseGrouped(text, '.') / divisor, ParseGrouped(text, ',') / divisor, unit};
}

// Nearly every cell is a few digits, perhaps with a minus and a point. A double holds those digits
// and the power of ten exactly, so one division rounds as from_chars does, in a third of its time.
bool ParseShort(absl::string_view cell, CellNumber& number) {
  static constexpr double kTens[] = {1e0, 1e1, 1e2,  1e3,  1e4,  1e5,  1e6, 1e7,
                                     1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14};
  static constexpr double kSigns[] = {1, -1};
  const int minus = static_cast<int>(cell[0] == '-');
  const char* const first = cell.data() + minus;
  const char* const end = cell.data() + cell.size();
  if (end - first > std::ssize(kTens)) return false;
  const char* next = first;
  int64_t digits = 0;
  const auto take_digits = [&] {
    const char* const start = next;
    for (; next < end && *next >= '0' && *next <= '9'; ++next) digits = 10 * digits + (*next - '0');
    return next - start;
  };
  const int64_t whole = take_digits();
  const bool has_point = next < end && *next == '.';
  if (has_point) ++next;
  const int64_t decimals = take_digits();
  if (next < end || whole + decimals == 0) return false;
  const double all = kSigns[minus] * static_cast<double>(digits);
  const bool may_group = decimals == 3 && whole > 0 && whole <= 3 && *first != '0';
  number.with_point = all / kTens[decimals];
  number.with_comma = !has_point || may_group ? all : NAN;
  return true;
}

[[gnu::noinline]] CellNumber ParseAny(absl::string_view cell) {
  if (cell.size() > kMaxNumberBytes || absl::ascii_isalpha(cell[0])) return {};
  const double plain = ParsePlain(cell);
  if (std::isnan(plain)) return ParseDecorated(cell);
  const size_t point = cell.find('.');
  if (point == absl::string_view::npos) return {plain, plain};
  if (point + 4 != cell.size()) return {plain};
  const bool has_minus = absl::ConsumePrefix(&cell, "-");
  return {plain, (has_minus ? -1 : 1) * ParseGrouped(cell, ',')};
}

std::string Mapped(absl::string_view text, int options) {
  utf8proc_uint8_t* mapped = nullptr;
  const auto size = utf8proc_map(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &mapped,
      static_cast<utf8proc_option_t>(options));  // NOLINT(*EnumCastOutOfRange)
  const std::unique_ptr<void, decltype(&std::free)> owner(mapped, std::free);
  // A folder's name need not be UTF-8, but a class's name in a model's file must be.
  return size < 0 ? absl::CHexEscape(text) : std::string(reinterpret_cast<char*>(mapped), size);
}

}  // namespace

CellNumber ParseNumber(absl::string_view cell) {
  CellNumber number;
  if (!cell.empty() && !ParseShort(cell, number)) number = ParseAny(cell);
  return number;
}

bool IsMissing(absl::string_view cell) {
  constexpr absl::string_view kWords[] = {
      "",        "na",      "n/a",   "nan",   "null",   "?",      "-",    "#n/a",
      "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "<na>", "\\N"};
  return std::ranges::any_of(kWords, [&](auto word) {
    return cell.size() == word.size() && absl::EqualsIgnoreCase(cell, word);
  });
}

bool IsMissingNumber(absl::string_view cell) {
  // Python's, pandas's, Stata's and people's. An amount of "none" may well be 0.
  constexpr absl::string_view kWords[] = {"None",   "NaT",     ".",       "--",      "\u2013",
                                          "\u2014", "missing", "Missing", "unknown", "Unknown"};
  return IsMissing(cell) || std::ranges::count(kWords, cell) > 0;
}

std::optional<bool> ParseTruth(absl::string_view cell) {
  if (absl::EqualsIgnoreCase(cell, "true")) return true;
  return absl::EqualsIgnoreCase(cell, "false") ? std::optional(false) : std::nullopt;
}

absl::string_view WithoutPadding(absl::string_view cell) {
  const auto consume = [&](absl::string_view padding) {
    return absl::ConsumePrefix(&cell, padding) || absl::ConsumeSuffix(&cell, padding);
  };
  do {
    while (!cell.empty() && IsBlank(cell.front())) cell.remove_prefix(1);
    while (!cell.empty() && IsBlank(cell.back())) cell.remove_suffix(1);
  } while (std::ranges::any_of(kPadding, consume));
  return cell;
}

std::string Composed(absl::string_view text) {
  if (std::ranges::all_of(text, absl::ascii_isascii)) return std::string(text);
  return Mapped(text, UTF8PROC_STABLE | UTF8PROC_COMPOSE);
}

std::string Folded(absl::string_view text) {
  if (std::ranges::all_of(text, absl::ascii_isascii)) return absl::AsciiStrToLower(text);
  return Mapped(text, UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);
}

std::string Squeezed(absl::string_view text, absl::string_view also) {
  std::string squeezed = Folded(text);
  std::ranges::replace_if(
      squeezed, [&](char byte) { return IsBlank(byte) || absl::StrContains(also, byte); }, ' ');
  absl::RemoveExtraAsciiWhitespace(&squeezed);
  return squeezed;
}

std::string NameKey(absl::string_view name) {
  return Squeezed(absl::StripPrefix(name, "# "), "._");
}

bool NamesLabels(absl::string_view name) {
  return std::ranges::count(kLabelNames, NameKey(name)) > 0;
}

bool NamesAnId(absl::string_view name) {
  const std::string key = NameKey(name);
  const bool is_camel_case =
      name.size() > 2 &&
      (absl::EndsWith(name, "Id") ||
       (absl::EndsWith(name, "ID") && absl::ascii_islower(name[name.size() - 3])));
  return key == "id" || key == "index" || absl::EndsWith(key, " id") || is_camel_case;
}

}  // namespace flatgrad
