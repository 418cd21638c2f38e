#include "api/command/flags.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/joined.h"
#include "base/refusal.h"
#include "base/spelling.h"

namespace flatgrad::api {
namespace {

// In bytes, or with K, M, G or T for powers of 1024.
std::optional<int64_t> ParseSize(const std::string& word) {
  const std::string upper = absl::AsciiStrToUpper(word);
  absl::string_view digits = upper;
  if (!absl::ConsumeSuffix(&digits, "IB")) absl::ConsumeSuffix(&digits, "B");
  const size_t unit = digits.empty() ? 0 : absl::string_view("KMGT").find(digits.back()) + 1;
  digits.remove_suffix(unit > 0 ? 1 : 0);
  double number = 0;
  if (!absl::SimpleAtod(digits, &number)) return std::nullopt;
  number = std::ldexp(number, static_cast<int>(10 * unit));
  if (number >= 1 && number < 0x1p62) return static_cast<int64_t>(number);
  return std::nullopt;
}

Option Parse(const std::string& spelling, const Values& values, const std::string& word) {
  const std::string start = absl::StrCat(spelling, " is ", Quoted(word), ", but must be ");
  if (values.form == Values::kWhole) {
    const auto least = static_cast<int64_t>(values.least);
    int64_t whole = 0;
    Require(absl::SimpleAtoi(word, &whole) && whole >= least && whole <= values.MostWhole(), start,
            "a whole number from ", least, " to ", values.MostWhole(), ".");
    return whole;
  }
  if (values.form == Values::kNumber) {
    double number = 0;
    Require(absl::SimpleAtod(word, &number) && number >= values.least && number <= values.most,
            start, "a number from ", values.least, " to ", values.most, ".");
    return number;
  }
  if (values.form == Values::kSize) {
    const std::optional<int64_t> bytes = ParseSize(word);
    Require(bytes.has_value(), start, "a size such as 512M or 2G.");
    return *bytes;
  }
  const std::vector<std::string> choices = values.Choices();
  Require(choices.empty() || std::ranges::count(choices, word) > 0, start, "one of ",
          absl::StrJoin(choices, ", "), ".");
  return word;
}

}  // namespace

Flag::Flag(const OptionRow& of)
    : row(of), spelling(of.flag ? of.flag : "--" + absl::StrReplaceAll(of.name, {{"_", "-"}})) {}

std::string Flag::Shown() const {
  if (row.values.listed != nullptr) return absl::StrJoin(row.values.Choices(), "|");
  return absl::StrCat(row.values.shown, is_list() ? " ..." : "");
}

void Flag::Take(const std::vector<std::string>& words, Options& options) const {
  Require(std::ranges::count(words, "") == 0, spelling, " is given an empty word.");
  for (size_t index = 0; row.field.kind == Field::kByGlob && index < words.size(); ++index) {
    Parse(spelling, row.values, words[index].substr(words[index].rfind('=') + 1));
  }
  const auto [entry, is_new] = options.try_emplace(std::string(row.name), words);
  Option& option = entry->second;
  if (row.field.kind == Field::kNumbers) {
    std::vector<double> numbers;
    for (const absl::string_view word : absl::StrSplit(words.back(), ','))
      numbers.push_back(*Parse("one of " + spelling, row.values, std::string(word)).get<double>());
    option = numbers;
  } else if (!is_list()) {
    option = Parse(spelling, row.values, words.back());
  } else if (!is_new) {
    option = Joined(*option.get<std::vector<std::string>>(), words);
  }
}

std::string DescribeUnexpected(const std::string& word, absl::Span<const std::string> known) {
  return absl::StrCat("unexpected ", Quoted(word), ".", DidYouMean(word, known));
}

}  // namespace flatgrad::api
