#include "io/data/columns/columns.h"

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/tables/cell.h"

namespace flatgrad::runtime {
namespace {

// The columns of `inputs`, in the training table's order.
std::vector<std::string> ColumnsOf(const Preparation& preparation,
                                   absl::Span<const std::string> inputs) {
  absl::flat_hash_map<absl::string_view, size_t> places;
  for (const std::string& name : preparation.header) places.emplace(name, places.size());
  std::vector<std::string> names;
  for (const auto& [name, input] : preparation.columns) {
    if (std::ranges::count(inputs, name) == 0) continue;
    for (const Feature& feature : input.features) names.push_back(feature.column);
  }
  names.erase(std::unique(names.begin(), names.end()), names.end());  // The parts of one column.
  // The columns of an input that had a table of its own stay in their order.
  if (std::ranges::all_of(names, [&](const std::string& name) { return places.contains(name); })) {
    std::ranges::sort(names, {}, [&](const std::string& name) { return places[name]; });
  }
  return names;
}

// A name for each of the table's columns, if it or the training table had no header, and it has
// just the `expected` columns, or all of the training table's with or without the labels. Else
// none.
std::vector<std::string> NamesByPlace(const Table& table, const std::vector<std::string>& expected,
                                      const Preparation& preparation) {
  const std::vector<std::string>& header = preparation.header;
  const auto is_unnamed = [](const std::string& name) { return absl::StartsWith(name, "#"); };
  if (table.has_header() && !std::ranges::all_of(header, is_unnamed)) return {};
  // An index, as pandas adds, must not push the features a column on.
  const std::string& first = table.columns()[0].name;
  const bool adds_index = table.has_header() && (first.empty() || NamesAnId(first)) &&
                          std::ranges::count(expected, "#1") > 0;
  std::vector<std::string> unlabelled = header;
  for (const Feature& target : preparation.targets()) std::erase(unlabelled, target.column);
  for (const bool has_index : {adds_index, false}) {
    for (std::vector<std::string> names : {expected, header, unlabelled}) {
      if (has_index) names.insert(names.begin(), "index");
      if (names.size() == table.columns().size()) return names;
    }
  }
  return {};
}

void WarnOfSkipped(const std::string& path, const Table& table, SkippedRows::Kind kind,
                   Warnings& warnings) {
  constexpr const char* kReasons[] = {"only empty cells",      "units, and no number",
                                      "the header again",      "totals or means",
                                      "a note below the data", "no label"};
  int64_t first = 0;
  int64_t count = 0;
  for (const SkippedRows& rows : table.skipped()) {
    if (rows.kind != kind) continue;
    if (count == 0) first = rows.first;
    count += rows.count;
  }
  if (count == 0) return;
  warnings.push_back(absl::StrCat(
      path, ": skipped row ", first,
      count == 1 ? ", which holds " : absl::StrCat(" and ", count - 1, " more, which hold "),
      kReasons[static_cast<int>(kind)], "."));
}

void WarnOfRows(const std::string& path, const Table& table, Warnings& warnings) {
  if (table.doubtful_header() > 0) {
    warnings.push_back(absl::StrCat(path, ": took row ", table.doubtful_header(),
                                    " for the header, though it holds numbers. If it is a sample, "
                                    "say --header-row 0."));
  }
  using enum SkippedRows::Kind;
  for (const SkippedRows::Kind kind : {kEmpty, kUnits, kHeader, kSummary, kNote}) {
    WarnOfSkipped(path, table, kind, warnings);
  }
}

}  // namespace

NamedTable::NamedTable(const Source& source, const CsvOptions& options,
                       const Preparation& preparation, absl::Span<const std::string> inputs,
                       Warnings& warnings)
    : path_(source.path), table_(About(path_, [&] {
        return source.columns.empty() ? Table(source.bytes, options, ColumnsOf(preparation, inputs))
                                      : Table(source.columns, options);
      })) {
  const size_t width = table_.columns().size();
  const std::vector<std::string> expected = ColumnsOf(preparation, inputs);
  const std::vector<std::string> by_place = NamesByPlace(table_, expected, preparation);
  for (size_t index = 0; index < width; ++index) {
    std::string name = by_place.empty() ? table_.columns()[index].name : by_place[index];
    if (name.empty() || places_.contains(name)) name = absl::StrCat("#", index + 1);
    places_.emplace(name, index);
    names_.push_back(std::move(name));
  }
  Require(table_.has_header() || expected.empty() || !by_place.empty(), path_, ": it has ", width,
          " columns and no header, but the model needs these ", expected.size(), ": ",
          QuotedList(expected), ".");
  for (size_t index = 0; index < width; ++index) places_.emplace(NameKey(names_[index]), index);
  WarnOfRows(path_, table_, warnings);
}

std::optional<size_t> NamedTable::Seek(const std::string& name) const {
  for (const std::string& key : {Composed(name), NameKey(name)}) {
    if (const auto found = places_.find(key); found != places_.end()) return found->second;
  }
  return std::nullopt;
}

size_t NamedTable::Find(const std::string& name) const {
  if (const std::optional<size_t> place = Seek(name)) return *place;
  Refuse(path_, ": it has no column ", Quoted(name), ".", DidYouMean(name, names_),
         " Its columns are ", QuotedList(names_), ".");
}

std::optional<size_t> NamedTable::SeekChosen(const std::string& name) const {
  size_t number = 0;
  const bool is_number = std::ranges::count(names_, name) == 0 && absl::SimpleAtoi(name, &number);
  return is_number && number >= 1 && number <= names_.size() ? number - 1 : Seek(name);
}

size_t NamedTable::Chosen(const std::string& name) const {
  const std::optional<size_t> place = SeekChosen(name);
  return place ? *place : Find(name);
}

// pandas calls such a column "Unnamed: 0" when it reads and saves the table again.
bool NamedTable::IsUnnamed(size_t place) const {
  const std::string& name = table_.columns()[place].name;
  return (name.empty() && table_.has_header()) || absl::StartsWith(name, "Unnamed: ");
}

bool NamedTable::SkipUnlabelled(absl::Span<const std::string> columns,
                                absl::Span<const std::string> classes, Warnings& warnings) {
  const int64_t rows = table_.rows();
  std::vector<size_t> places;
  for (const std::string& name : columns) {
    const size_t place = Find(name);
    const ColumnFacts& facts = table_.columns()[place];
    if (facts.numbers + (facts.holds_words() ? facts.words : 0) < rows) places.push_back(place);
  }
  if (places.empty()) return false;
  About(path_, [&] {
    table_.SkipUnlabelled([&](int64_t row, Cells cells) {
      return std::ranges::any_of(places, [&](size_t place) {
        const absl::string_view cell = cells[place];
        // "unknown" may well be a class.
        const bool is_word = table_.columns()[place].holds_words() && !IsMissing(cell);
        return !is_word && table_.IsGap(row, place, cell) && std::ranges::count(classes, cell) == 0;
      });
    });
  });
  WarnOfSkipped(path_, table_, SkippedRows::Kind::kUnlabelled, warnings);
  return table_.rows() < rows;
}

std::map<int64_t, int64_t> EmptyRowsIn(absl::Span<const NamedTable> tables) {
  std::map<int64_t, int64_t> counts;
  int64_t first_sample = 0;
  for (const NamedTable& named : tables) {
    for (const SkippedRows& rows : named.table().skipped()) {
      const bool is_subtotal =
          rows.kind == SkippedRows::Kind::kSummary && rows.samples_above < named.table().rows();
      if (rows.kind == SkippedRows::Kind::kEmpty || is_subtotal) {
        counts[first_sample + rows.samples_above] += rows.count;
      }
    }
    first_sample += named.table().rows();
  }
  return counts;
}

}  // namespace flatgrad::runtime
