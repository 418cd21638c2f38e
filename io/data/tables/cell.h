// What the text in a table's cell means. Internal.
#pragma once

#include <cmath>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace flatgrad {

// From here on, a double lacks some whole numbers.
inline constexpr double kMostExactWhole = 0x1p53;

// A cell's value with either decimal mark, or NaN where it cannot have that mark: "1,234" is 1234
// or 1.234, but "1,5" only 1.5.
struct CellNumber {
  double with_point = NAN;
  double with_comma = NAN;
  absl::string_view unit;  // Its currency sign or "%", in static memory; or "".

  explicit operator bool() const { return !std::isnan(with_point) || !std::isnan(with_comma); }
  bool ambiguous() const { return with_point < with_comma || with_point > with_comma; }
  // The value with the preferred mark, or else with the other.
  double Preferring(bool comma) const {
    return std::isnan(comma ? with_comma : with_point) == comma ? with_point : with_comma;
  }
};

// Takes finite numbers, with thousands separators, an exponent, a currency sign, a percent sign,
// and a minus in any of its spellings.
CellNumber ParseNumber(absl::string_view cell);
inline bool IsNumber(absl::string_view cell) { return static_cast<bool>(ParseNumber(cell)); }

// Whether the cell is empty, or says that it has no value: "NA", "#DIV/0!" and the like.
bool IsMissing(absl::string_view cell);
// The same, with the words that say so only among numbers or dates: "None", "unknown" and others.
bool IsMissingNumber(absl::string_view cell);

// Of TRUE and FALSE in any letter case.
std::optional<bool> ParseTruth(absl::string_view cell);

// Without the spaces around it, no-break ones included, and without the control characters and
// byte-order marks that exports leave there.
absl::string_view WithoutPadding(absl::string_view cell);
inline absl::string_view Trimmed(absl::string_view cell) {  // The same, and quick if there is none.
  const auto is_plain = [](char letter) { return static_cast<signed char>(letter) > ' '; };
  return !cell.empty() && is_plain(cell.front()) && is_plain(cell.back()) ? cell
                                                                          : WithoutPadding(cell);
}

// With accents as single characters (NFC), since systems differ in how they store them.
std::string Composed(absl::string_view text);
// The same without letter case, to match names by.
std::string Folded(absl::string_view text);
// The same with one space for each run of spaces, control characters and `also`.
std::string Squeezed(absl::string_view text, absl::string_view also = "");
// What the spellings of a column's name share. R and databases write "." and "_" for a space, and
// NumPy puts "# " before the first name.
std::string NameKey(absl::string_view name);

// Names that mark the labels' column, the likeliest first.
inline constexpr const char* kLabelNames[] = {"label", "labels", "target", "class"};
bool NamesLabels(absl::string_view name);
// As "id", "index", "user_id" and "CustomerID" do.
bool NamesAnId(absl::string_view name);

}  // namespace flatgrad
