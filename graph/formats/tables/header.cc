#include "flatgrad/graph/formats/tables/header.h"

#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/graph/refusal.h"

namespace flatgrad {
namespace {

constexpr size_t kHeadRows = 200;

struct Row {
  int64_t number;
  std::vector<std::string> cells;
};

// The first rows of a table.
class Head {
 public:
  Head(const CsvText& text, int64_t from_row) {
    ForEachCsvRow(text, [&](int64_t row, Cells cells) {
      const bool names_separator = row == 1 && absl::StartsWithIgnoreCase(cells[0], "sep=");
      if (row >= from_row && !names_separator) rows_.push_back({row, {cells.begin(), cells.end()}});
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

  const Row* HeaderNaming(absl::Span<const std::string> expected) const {
    std::set<std::string> keys;
    for (const std::string& name : expected) {
      if (!name.empty() && !ParseNumber(name)) keys.insert(Folded(name));
    }
    if (keys.empty()) return nullptr;
    const auto matches = [&](const Row& row) {
      return std::ranges::count_if(row.cells,
                                   [&](auto& cell) { return keys.contains(Folded(cell)); });
    };
    const Row& best = *std::ranges::max_element(rows_, {}, matches);
    return 2 * matches(best) > std::ssize(keys) ? &best : nullptr;
  }

  const Row* HeaderAboveNumbers() const {
    const Row* best = nullptr;
    const Row* rival = nullptr;
    size_t most = width_ / 2;
    for (const Row& row : rows_) {
      if (CountsColumns(row) || (number_columns_.empty() && IsFull(row))) return best ? best : &row;
      if (IsFull(row) && HasNumbers(row)) break;
      if (HasNumbers(row) || !HasWordsForNumbers(row)) continue;
      std::set<absl::string_view> names(row.cells.begin(), row.cells.end());
      names.erase("");
      if (names.size() == most && best != nullptr) rival = &row;
      if (names.size() > most)
        std::tie(best, rival, most) = std::tuple(&row, nullptr, names.size());
    }
    if (rival == nullptr) return best;
    Refuse("either row ", best->number, " or row ", rival->number,
           " could be the header. Say which with --header-row.");
  }

  TableLayout Below(const Row* header) const {
    TableLayout layout{.width = width_};
    const Row* data = first();
    const Row* end = data + rows_.size();
    if (header == nullptr) {
      // A title is one cell.
      while (data + 1 < end && width_ > 1 && data->cells.size() == 1) ++data;
    } else {
      for (const std::string& cell : header->cells) layout.names.push_back(Composed(cell));
      layout.names[0] = std::string(absl::StripPrefix(layout.names[0], "# "));  // numpy.savetxt's.
      layout.width = layout.names.size();
      data = header + 1;
      if (data + 1 < end && !HasNumbers(*data) && HasWordsForNumbers(*data)) {
        layout.units_row = data++->number;
      }
      Require(data < end, "it has a header, but no rows of data below it.");
    }
    layout.first_row = data->number;
    return layout;
  }

 private:
  bool IsFull(const Row& row) const { return row.cells.size() >= width_; }

  bool AnyNumberColumn(const Row& row, bool (*test)(absl::string_view)) const {
    return std::ranges::any_of(number_columns_, [&](size_t column) {
      return column < row.cells.size() && test(row.cells[column]);
    });
  }
  bool HasNumbers(const Row& row) const {
    return AnyNumberColumn(row, [](auto cell) { return static_cast<bool>(ParseNumber(cell)); });
  }
  bool HasWordsForNumbers(const Row& row) const {
    return AnyNumberColumn(row, [](auto cell) { return !IsMissing(cell); });
  }

  // pandas names unnamed columns 0, 1, 2, ..., after an index and before any added ones.
  bool CountsColumns(const Row& row) const {
    if (&row != first()) return false;
    int count = 0;
    for (const std::string& cell : row.cells) {
      if (ParseNumber(cell) && cell != absl::StrCat(count++)) return false;
    }
    return count >= 3;
  }

  std::vector<Row> rows_;
  size_t width_ = 0;  // The commonest.
  std::vector<size_t> number_columns_;
};

}  // namespace

TableLayout FindLayout(const CsvText& text, std::optional<int64_t> header_row,
                       absl::Span<const std::string> expected) {
  const Head head(text, header_row.value_or(0));
  if (header_row) return head.Below(*header_row > 0 ? head.first() : nullptr);
  const Row* header = head.HeaderNaming(expected);
  return head.Below(header != nullptr ? header : head.HeaderAboveNumbers());
}

}  // namespace flatgrad
