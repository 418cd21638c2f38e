#include "io/data/tables/header.h"

#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "io/data/tables/cell.h"

namespace flatgrad {
namespace {

constexpr size_t kHeadRows = 200;

struct Row {
  int64_t number;
  std::vector<std::string> cells;  // Up to the last that is not empty.
  size_t separated;                // With those that follow.
};

// One of the usual symbols, alone or in a product or quotient such as "kg/m2".
bool LooksLikeAUnit(absl::string_view cell) {
  constexpr absl::string_view kSymbols[] = {
      "%",       "$",     "\u20AC",    "\u00A3", "usd", "eur",  "gbp", "\u00B0",  "\u00B0c",
      "\u00B0f", "deg",   "degc",      "rad",    "k",   "c",    "nm",  "\u03BCm", "um",
      "mm",      "cm",    "m",         "km",     "in",  "ft",   "mi",  "mg",      "g",
      "kg",      "lb",    "lbs",       "ms",     "s",   "sec",  "min", "h",       "hr",
      "days",    "yr",    "years",     "ml",     "dl",  "l",    "mol", "mmol",    "pa",
      "hpa",     "kpa",   "mpa",       "bar",    "psi", "mmhg", "n",   "kn",      "j",
      "kj",      "kcal",  "w",         "kw",     "kwh", "mw",   "v",   "mv",      "a",
      "ma",      "hz",    "khz",       "rpm",    "bpm", "db",   "ppm", "mph",     "hp",
      "unit",    "units", "yyyy-mm-dd"};
  if (IsMissing(cell)) return true;
  const std::vector<std::string> factors = absl::StrSplit(Folded(cell), absl::ByAnyChar("/*"));
  return std::ranges::all_of(factors, [&](absl::string_view factor) {
    const size_t power = factor.find_last_not_of("^-23") + 1;
    return std::ranges::count(kSymbols, factor.substr(0, power)) > 0;
  });
}

// Of being the header, for rows with equally many words. Comments and "(cm)" are the least likely.
constexpr int kLikeliest = 3;
int Likelihood(const Row& row) {
  if (std::ranges::any_of(row.cells, NamesLabels)) return kLikeliest;
  const auto is_aside = [](absl::string_view cell) {
    return IsMissing(cell) || absl::StartsWith(cell, "(") || absl::StartsWith(cell, "[");
  };
  if (absl::StartsWith(row.cells[0], "# ") || std::ranges::all_of(row.cells, is_aside)) return 0;
  return 2 * std::ranges::count_if(row.cells, LooksLikeAUnit) >= std::ssize(row.cells) ? 1 : 2;
}

// The first rows of a table.
class Head {
 public:
  Head(const CsvText& text, int64_t from_row, absl::Span<const std::string> expected) {
    for (const std::string& name : expected) {
      (ParseNumber(name) ? expected_numbers_ : expected_words_).insert(NameKey(name));
    }
    ForEachCsvRow(text, [&](int64_t row, Cells all) {
      const Cells cells = Written(all);
      if (row == 1 && absl::StartsWithIgnoreCase(all[0], "sep=")) top_ = 2;
      if (row < std::max(from_row, top_) || cells.empty()) return true;
      rows_.push_back({row, {cells.begin(), cells.end()}, all.size()});
      return rows_.size() < kHeadRows;
    });
    Require(!rows_.empty(), "it has no rows", from_row > 1 ? " from the header's on." : ".");
    std::map<size_t, int> rows_by_width;
    for (const Row& row : rows_) {
      const size_t width = row.cells.size();
      if (++rows_by_width[width] >= rows_by_width[width_]) width_ = width;
    }
    // The later rows are the surest to be data.
    std::vector<int> lead(width_);
    for (const Row& row : absl::MakeConstSpan(rows_).subspan(rows_.size() / 2)) {
      for (size_t column = 0; column < std::min(width_, row.cells.size()); ++column) {
        const std::string& cell = row.cells[column];
        lead[column] += ParseNumber(cell) ? 2 : IsMissing(cell) ? 0 : -1;
      }
    }
    for (size_t column = 0; column < width_; ++column) {
      if (lead[column] > 0) number_columns_.push_back(column);
    }
  }

  const Row* first() const { return rows_.data(); }

  TableLayout Layout() const {
    const Row* header = HeaderAsExpected();
    if (header == nullptr) header = HeaderAboveNumbers();
    if (header != nullptr) return Below(header);
    const Row& top = FirstFull();
    // Only its names can tell the header of a few rows of words, and it has none that are expected.
    if (number_columns_.empty() && !expected_words_.empty() && Matches(top, expected_words_) == 0) {
      return Below(nullptr);
    }
    std::vector<const std::vector<std::string>*> below;
    for (const Row* row = &top + 1; row < end(); ++row) {
      if (width_ == 1 || row->cells != top.cells) below.push_back(&row->cells);
    }
    const FirstRow judged = JudgeFirstRow(top.cells, below);
    TableLayout layout = Below(judged == FirstRow::kSample ? nullptr : &top);
    if (judged == FirstRow::kLikelyHeader) layout.doubtful_header = top.number;
    return layout;
  }

  TableLayout Below(const Row* header) const {
    TableLayout layout{.width = width_, .first_row = top_};
    if (header == nullptr) {
      // A title is one cell.
      for (const Row* row = first(); row + 1 < end() && width_ > 1 && IsTitle(*row); ++row) {
        layout.first_row = row[1].number;
      }
      return layout;
    }
    if (LeavesOutRowNames(*header)) layout.names.emplace_back();
    layout.width = layout.names.size() + header->separated;
    for (const std::string& cell : header->cells) layout.names.push_back(Composed(cell));
    layout.names[0] = std::string(absl::StripPrefix(layout.names[0], "# "));  // numpy.savetxt's.
    if (header->cells[0] == "#" && header->cells.size() == width_ + 1) {  // The same, with spaces.
      layout.names.erase(layout.names.begin());
    }
    if (!std::ranges::all_of(header->cells, IsNumber)) {
      layout.header_cells = header->cells;
    }
    layout.first_row = header->number + 1;
    if (header + 2 < end() && HoldsUnits(header[1])) layout.units_row = header[1].number;
    return layout;
  }

 private:
  const Row* end() const { return rows_.data() + rows_.size(); }

  const Row& FirstFull() const {
    return *std::ranges::find_if(rows_, [&](const Row& row) { return IsFull(row); });
  }

  static size_t Matches(const Row& row, const std::set<std::string>& keys) {
    return std::ranges::count_if(row.cells,
                                 [&](auto& cell) { return keys.contains(NameKey(cell)); });
  }

  const Row* HeaderAsExpected() const {
    if (expected_words_.empty()) {
      const bool has_all = Matches(FirstFull(), expected_numbers_) >= expected_numbers_.size();
      return has_all && !expected_numbers_.empty() ? &FirstFull() : nullptr;
    }
    const Row* best = nullptr;
    size_t most = expected_words_.size() / 2;
    for (const Row* row = first(); row < end() && most < expected_words_.size(); ++row) {
      const size_t matches = Matches(*row, expected_words_);
      if (matches > most) std::tie(best, most) = std::pair(row, matches);
    }
    if (best == nullptr) return nullptr;
    for (const Row* above = first(); above < best; ++above) {
      Require(!IsFull(*above) || number_columns_.size() < 2 || HasWordsForNumbers(*above) ||
                  !HasNumbers(*above),
              "row ", above->number, " looks like a sample, but the header is row ", best->number,
              ". Move the header up, or leave out what is above it with --header-row.");
    }
    return best;
  }

  const Row* HeaderAboveNumbers() const {
    const Row* best = nullptr;
    const Row* rival = nullptr;
    std::pair<size_t, int> most(width_ / 2, kLikeliest);
    for (const Row& row : rows_) {
      if (IsFull(row) && HasNumbers(row)) break;
      if (HasNumbers(row) || !HasWordsForNumbers(row)) continue;
      if (best != nullptr && IsFull(*best) && SharesAWordWithSamples(row)) break;
      std::set<absl::string_view> names(row.cells.begin(), row.cells.end());
      names.erase("");
      const std::pair rank(names.size(), Likelihood(row));
      if (rank == most && best != nullptr) rival = &row;
      if (rank > most) std::tie(best, rival, most) = std::tuple(&row, nullptr, rank);
    }
    if (rival == nullptr) return best;
    Refuse("either row ", best->number, " or row ", rival->number,
           " could be the header. Say which with --header-row.");
  }

  bool IsFull(const Row& row) const { return row.cells.size() >= width_; }

  bool AnyNumberColumn(const Row& row, bool (*test)(absl::string_view)) const {
    return std::ranges::any_of(number_columns_, [&](size_t column) {
      return column < row.cells.size() && test(row.cells[column]);
    });
  }
  bool HasNumbers(const Row& row) const { return AnyNumberColumn(row, IsNumber); }
  bool HasWordsForNumbers(const Row& row) const {
    return AnyNumberColumn(row,
                           [](auto cell) { return !IsMissingNumber(cell) && !ParseNumber(cell); });
  }

  static bool IsTitle(const Row& row) {
    return row.cells.size() == 1 && !ParseNumber(row.cells[0]);
  }

  // As a sample does whose numbers are mistyped.
  bool SharesAWordWithSamples(const Row& row) const {
    return std::any_of(&row + 1, end(), [&](const Row& sample) {
      for (size_t at = 0; at < std::min(row.cells.size(), sample.cells.size()); ++at) {
        if (row.cells[at] == sample.cells[at] && !IsMissing(row.cells[at]))
          return HasNumbers(sample);
      }
      return false;
    });
  }

  bool HoldsUnits(const Row& row) const {
    const auto says_none = [](const std::string& cell) { return cell.empty() || cell == "-"; };
    return !number_columns_.empty() && !HasNumbers(row) && !SharesAWordWithSamples(row) &&
           (HasWordsForNumbers(row) || std::ranges::all_of(row.cells, says_none));
  }

  // R's write.table gives the rows' names, which are 1, 2, ... or words, no cell in the header.
  bool LeavesOutRowNames(const Row& header) const {
    if (header.separated + 1 != width_ || &header + 1 == end()) return false;
    std::set<absl::string_view> names;
    int64_t count = 0;
    bool counts = true;
    for (const Row* row = &header + 1; row < end(); ++row) {
      if (row->separated != width_ || !names.insert(row->cells[0]).second) return false;
      counts = counts && row->cells[0] == absl::StrCat(++count);
    }
    return counts || std::ranges::count(number_columns_, 0) == 0;
  }

  std::set<std::string> expected_words_;  // As keys, as are the next.
  std::set<std::string> expected_numbers_;
  std::vector<Row> rows_;
  int64_t top_ = 1;   // The first row that is part of the table.
  size_t width_ = 0;  // The commonest.
  std::vector<size_t> number_columns_;
};

}  // namespace

TableLayout FindLayout(const CsvText& text, std::optional<int64_t> header_row,
                       absl::Span<const std::string> expected) {
  const Head head(text, header_row.value_or(0), expected);
  return header_row ? head.Below(*header_row > 0 ? head.first() : nullptr) : head.Layout();
}

}  // namespace flatgrad
