#include "io/data/columns/columns.h"

#include <cmath>
#include <limits>

#include "absl/strings/match.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/columns/table_samples.h"
#include "io/data/tables/cell.h"
#include "io/data/task/words.h"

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
  // The columns of an input that had a table of its own stay in their order.
  if (std::ranges::all_of(names, [&](const std::string& name) { return places.contains(name); })) {
    std::ranges::sort(names, {}, [&](const std::string& name) { return places[name]; });
  }
  return names;
}

// A name for each of the table's columns, if it or the training table had no header, and it has
// just the `expected` columns or all of `header`. Else none.
std::vector<std::string> NamesByPlace(const Table& table, const std::vector<std::string>& expected,
                                      const std::vector<std::string>& header) {
  const auto is_unnamed = [](const std::string& name) { return absl::StartsWith(name, "#"); };
  if (table.has_header() && !std::ranges::all_of(header, is_unnamed)) return {};
  // An index, as pandas adds, must not push the features a column on.
  const std::string& first = table.columns()[0].name;
  const bool adds_index = table.has_header() && (first.empty() || NamesAnId(first)) &&
                          std::ranges::count(expected, "#1") > 0;
  for (const bool has_index : {adds_index, false}) {
    for (std::vector<std::string> names : {expected, header}) {
      if (has_index) names.insert(names.begin(), "index");
      if (names.size() == table.columns().size()) return names;
    }
  }
  return {};
}

void WarnOfRows(const std::string& path, const Table& table, Warnings& warnings) {
  if (table.doubtful_header() > 0) {
    warnings.push_back(absl::StrCat(path, ": took row ", table.doubtful_header(),
                                    " for the header, though it holds numbers. If it is a sample, "
                                    "say --header-row 0."));
  }
  constexpr const char* kReasons[] = {"only empty cells", "units, and no number",
                                      "the header again", "totals or means",
                                      "a note below the data"};
  std::map<SkippedRows::Kind, SkippedRows> by_kind;
  for (const SkippedRows& rows : table.skipped()) {
    const auto [entry, is_first] = by_kind.emplace(rows.kind, rows);
    if (!is_first) entry->second.count += rows.count;
  }
  for (const auto& [kind, rows] : by_kind) {
    warnings.push_back(
        absl::StrCat(path, ": skipped row ", rows.first,
                     rows.count == 1 ? ", which holds "
                                     : absl::StrCat(" and ", rows.count - 1, " more, which hold "),
                     kReasons[static_cast<int>(kind)], "."));
  }
}

// Between tables. A spreadsheet may save 12% as 0.12, which is the same, and a person may type it
// as 12, which is not. The size of the numbers tells which.
void RequireSameUnit(const Feature& feature, const ColumnFacts& column) {
  if (!feature.words.empty() || feature.unit == column.unit) return;
  const double size = std::sqrt(column.moments.variance() + std::pow(column.moments.mean(), 2));
  const double usual = std::hypot(feature.mean, feature.deviation);
  bool differs = !feature.unit.empty() && !column.unit.empty();
  if (feature.unit == "%") differs |= size > 10 * usual;
  if (column.unit == "%") differs |= feature.is_scaled() && 10 * size < usual;
  const auto shown = [](absl::string_view unit) { return unit.empty() ? "plain numbers" : unit; };
  Require(!differs, "column ", Quoted(feature.column), " is in ", shown(column.unit),
          ", but in the training data it was in ", shown(feature.unit),
          ". Write it in the same unit.");
}

// Where one feature's cells come from, and where they go.
struct Route {
  const Feature* feature;
  WordCoder coder;
  TableSamples::Place place;
  size_t column = 0;

  void Write(const Table& table, int64_t row, absl::string_view cell, int64_t sample) const {
    Tensor* const array = place.array;
    const int64_t at = sample * place.stride + place.offset;
    if (!feature->words.empty()) {
      const std::string word = table.Word(row, column, cell);
      return Locating([&] { return table.Place(row, column); },
                      [&] {
                        place.is_number ? array->Set(at, static_cast<double>(coder.NumberOf(word)))
                                        : coder.Write(word, *array, at);
                      });
    }
    const double value = (table.Number(row, column, cell) - feature->mean) / feature->deviation;
    if (array->dtype() == kFloat32 && std::abs(value) <= std::numeric_limits<float>::max()) {
      array->mutable_data<float>()[at] = static_cast<float>(value);  // The usual case, quickly.
      return;
    }
    array->Set(at, value);
    const double kept = array->DoubleAt(at);
    if (IsFloat(array->dtype()) ? std::isfinite(kept)
                                : kept == value && std::abs(value) < kMostExactWhole)
      return;
    Refuse(table.Place(row, column), " holds ", Quoted(cell), ", which does not fit the model's ",
           NameOf(array->dtype()), ".");
  }
};

// Names that differ only in letter case, as "T" and "t" do, need a column each.
void FindColumns(const NamedTable& table, std::vector<Route>& routes) {
  absl::flat_hash_map<size_t, absl::string_view> takers;
  for (Route& route : routes) {
    const std::string& name = route.feature->column;
    route.column = table.Find(name);
    const absl::string_view other = takers.emplace(route.column, name).first->second;
    Require(other == name, table.path(), ": it has only one column for both ", Quoted(other),
            " and ", Quoted(name), ".");
  }
}

}  // namespace

NamedTable::NamedTable(const Source& source, const CsvOptions& options,
                       const Preparation& preparation, absl::Span<const std::string> inputs,
                       Warnings& warnings)
    : path_(source.path), table_(About(path_, [&] {
        return Table(source.bytes, options, ColumnsOf(preparation, inputs));
      })) {
  const size_t width = table_.columns().size();
  const std::vector<std::string> expected = ColumnsOf(preparation, inputs);
  const std::vector<std::string> by_place = NamesByPlace(table_, expected, preparation.header);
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

size_t NamedTable::Find(const std::string& name) const {
  for (const std::string& key : {Composed(name), NameKey(name)}) {
    if (const auto found = places_.find(key); found != places_.end()) return found->second;
  }
  Refuse(path_, ": it has no column ", Quoted(name), ".", DidYouMean(name, names_),
         " Its columns are ", QuotedList(names_), ".");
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

NamedSamples EncodeTables(absl::Span<const NamedTable> tables, const Preparation& preparation,
                          absl::Span<const std::string> inputs) {
  int64_t rows = 0;
  for (const NamedTable& named : tables) rows += named.table().rows();
  NamedSamples arrays;
  std::vector<Route> routes;
  for (const auto& [name, input] : preparation.columns) {
    if (std::ranges::count(inputs, name) == 0) continue;
    const auto samples = std::make_shared<TableSamples>(input, rows);
    for (size_t index = 0; index < input.features.size(); ++index) {
      const Feature& feature = input.features[index];
      routes.push_back({&feature, WordCoder(feature), samples->places()[index]});
    }
    arrays[name] = samples;
  }
  int64_t sample = 0;
  for (const NamedTable& named : tables) {
    FindColumns(named, routes);
    About(named.path(), [&] {
      for (const Route& route : routes) {
        RequireSameUnit(*route.feature, named.table().columns()[route.column]);
      }
      named.table().ForEachRow([&](int64_t row, Cells cells) {
        for (const Route& route : routes)
          route.Write(named.table(), row, cells[route.column], sample);
        ++sample;
      });
    });
  }
  return arrays;
}

}  // namespace flatgrad::runtime
