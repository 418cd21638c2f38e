// Judges a first row by the rows below it.
#include <algorithm>
#include <set>

#include "io/data/tables/cell.h"
#include "io/data/tables/header.h"

namespace flatgrad {
namespace {

using Row = std::vector<std::string>;

// The cells of one column, below the first row.
struct Below {
  std::vector<double> numbers;
  std::set<absl::string_view> words;
  size_t word_cells = 0;

  Below(absl::Span<const Row* const> rows, size_t column) {
    for (const Row* row : rows) {
      if (column >= row->size() || (*row)[column].empty()) continue;
      if (const CellNumber number = ParseNumber((*row)[column])) {
        numbers.push_back(number.Preferring(/*comma=*/false));
      } else {
        words.insert((*row)[column]);
        ++word_cells;
      }
    }
  }

  bool holds_numbers() const { return numbers.size() > word_cells; }

  // Whether it lies far outside their range, or is whole where none of them is.
  bool IsUnlike(double number) const {
    constexpr size_t kFewest = 5;
    if (!holds_numbers()) return word_cells >= kFewest;
    if (numbers.size() < kFewest) return false;
    const auto [least, most] = std::ranges::minmax(numbers);
    const auto is_whole = [](double each) { return each == std::trunc(each); };
    return number < 2 * least - most || number > 2 * most - least ||
           (is_whole(number) && std::ranges::none_of(numbers, is_whole));
  }
};

std::vector<double> NumbersIn(const Row& row) {
  std::vector<double> numbers;
  for (const std::string& cell : row) {
    if (const CellNumber number = ParseNumber(cell)) numbers.push_back(number.Preferring(false));
  }
  return numbers;
}

bool IsOrdered(const std::vector<double>& numbers) {
  return std::ranges::adjacent_find(numbers, std::greater_equal()) == numbers.end() ||
         std::ranges::adjacent_find(numbers, std::less_equal()) == numbers.end();
}

// pandas names unnamed columns 0, 1, 2, ..., after an index and before any added ones.
bool Counts(const Row& row) {
  int count = 0;
  return std::ranges::all_of(row, [&](const std::string& cell) {
    return !ParseNumber(cell) || cell == std::to_string(count++);
  });
}

// As years and wavelengths are: in order, and many or close together.
bool AreSeries(const std::vector<double>& numbers) {
  const auto [least, most] = std::ranges::minmax(numbers);
  return IsOrdered(numbers) && (numbers.size() >= 5 || most <= 2 * least);
}

// A header of years needs no help from the size of the numbers below it.
bool AreYears(const std::vector<double>& numbers) {
  const auto is_year = [](double each) {
    return each >= 1800 && each <= 2100 && each == std::trunc(each);
  };
  const auto are_apart = [](double a, double b) { return std::abs(a - b) > 10; };
  return numbers.size() >= 2 && std::ranges::all_of(numbers, is_year) && IsOrdered(numbers) &&
         std::ranges::adjacent_find(numbers, are_apart) == numbers.end();
}

}  // namespace

FirstRow JudgeFirstRow(const Row& cells, absl::Span<const Row* const> below) {
  size_t unlike = 0;        // Numbers.
  size_t over_numbers = 0;  // Words, as are the next.
  size_t strangers = 0;     // Never seen among words that repeat.
  size_t familiar = 0;
  bool names_labels = false;
  bool has_numbers_below = false;
  for (size_t index = 0; index < cells.size(); ++index) {
    const Below column(below, index);
    has_numbers_below |= column.holds_numbers();
    if (const CellNumber number = ParseNumber(cells[index])) {
      unlike += column.IsUnlike(number.Preferring(/*comma=*/false)) ? 1 : 0;
    } else if (column.words.contains(cells[index])) {
      familiar += IsMissing(cells[index]) ? 0 : 1;
    } else if (!IsMissing(cells[index])) {
      over_numbers += column.holds_numbers() ? 1 : 0;
      strangers += 2 * column.words.size() < column.word_cells ? 1 : 0;
      names_labels |= NamesLabels(cells[index]);
    }
  }
  // A column may be named after one of its words, as "windy" over "windy" and "calm".
  if (!names_labels && familiar > 0 && familiar >= strangers + over_numbers)
    return FirstRow::kSample;
  const std::vector<double> numbers = NumbersIn(cells);
  const bool counts = Counts(cells);
  const bool has_index = cells[0].empty() && Below(below, 0).numbers.size() == below.size();
  if (names_labels || (counts && has_index) ||
      over_numbers >= std::max<size_t>(numbers.size(), 2)) {
    return FirstRow::kHeader;
  }
  if (numbers.empty()) return has_numbers_below ? FirstRow::kSample : FirstRow::kHeader;
  // Eight numbers fall in order by chance once in 20,000 times.
  const bool alone_in_order =
      numbers.size() >= 8 &&
      std::ranges::none_of(below, [](const Row* row) { return IsOrdered(NumbersIn(*row)); });
  const bool stands_out = unlike == numbers.size() && unlike + over_numbers + strangers >= 2;
  const auto holds_years = [](const Row* row) { return AreYears(NumbersIn(*row)); };
  const bool alone_in_years = AreYears(numbers) && below.size() >= 5 &&
                              20 * std::ranges::count_if(below, holds_years) < std::ssize(below);
  const bool is_likely =
      !below.empty() &&
      (counts ? numbers.size() >= 3 || stands_out
              : AreSeries(numbers) && (stands_out || alone_in_order || alone_in_years));
  return is_likely ? FirstRow::kLikelyHeader : FirstRow::kSample;
}

}  // namespace flatgrad
