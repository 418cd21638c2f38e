#include "io/data/columns/encode.h"

#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/columns/table_samples.h"
#include "io/data/tables/dates.h"
#include "io/data/task/words.h"

namespace flatgrad::runtime {
namespace {

// In deviations. Evenly spread dates reach 1.7, so a trend goes on for a third of their span. A
// later date, or a 9999-12-31 that stands for "never", then cannot drown out the other features.
constexpr double kFarthestDate = 3;

// Between tables. A spreadsheet may save 12% as 0.12, which is the same, and a person may type it
// as 12, which is not. The size of the numbers tells which.
void RequireSameUnit(const Feature& feature, const ColumnFacts& column) {
  if (!feature.words.empty() || feature.part != CellPart::kValue || feature.unit == column.unit) {
    return;
  }
  const double size = std::sqrt(column.moments.variance() + std::pow(column.moments.mean(), 2));
  const double usual = std::hypot(feature.mean, feature.deviation);
  bool differs = !feature.unit.empty() && !column.unit.empty();
  if (feature.unit == "%") differs |= size > 10 * usual;
  if (column.unit == "%") differs |= feature.is_scaled() && column.numbers > 0 && 10 * size < usual;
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

  // The rest is for the present table.
  size_t column = 0;
  DateOrder date_order = DateOrder::kUnknown;
  int64_t gaps = 0;       // Among numbers and dates.
  int64_t strangers = 0;  // Cells with a word that the feature lacks.
  WordCount first_stranger;
};

// Writes one table's rows.
class Encoder {
 public:
  Encoder(const NamedTable& named, std::vector<Route> routes)
      : named_(named), table_(named.table()), routes_(std::move(routes)) {
    // Names that differ only in letter case, as "T" and "t" do, need a column each.
    absl::flat_hash_map<size_t, absl::string_view> takers;
    for (Route& route : routes_) {
      const Feature& feature = *route.feature;
      route.column = named.Find(feature.column);
      const absl::string_view other = takers.emplace(route.column, feature.column).first->second;
      Require(other == feature.column, named.path(), ": it has only one column for both ",
              Quoted(other), " and ", Quoted(feature.column), ".");
      About(named.path(), [&] { RequireSameUnit(feature, table_.columns()[route.column]); });
      if (feature.part < CellPart::kDays) continue;
      route.date_order = table_.OrderOfDates(route.column);
      if (route.date_order == DateOrder::kUnknown) route.date_order = feature.date_order;
    }
  }

  void Write(int64_t row, Cells cells, int64_t sample) {
    dated_column_ = cells.size();
    for (Route& route : routes_) {
      const int64_t at = sample * route.place.stride + route.place.offset;
      if (route.feature->words.empty()) {
        WriteNumber(route, row, cells[route.column], at);
      } else {
        WriteWord(route, row, cells[route.column], at);
      }
    }
  }

  void Warn(Warnings& warnings) const {
    absl::flat_hash_set<size_t> expected;  // The model has learnt what their gaps mean.
    for (const Route& route : routes_) {
      if (route.feature->part == CellPart::kAbsence) expected.insert(route.column);
    }
    std::vector<std::string> filled;
    int64_t gaps = 0;
    for (const Route& route : routes_) {
      if (route.strangers > 0) warnings.push_back(WarningOfStrangers(route));
      const bool is_void = route.gaps == table_.rows() && route.gaps > 1;
      if (route.gaps == 0 || route.feature->part > CellPart::kDays ||
          (expected.contains(route.column) && !is_void)) {
        continue;
      }
      filled.push_back(route.feature->column);
      gaps += route.gaps;
    }
    if (filled.empty()) return;
    warnings.push_back(absl::StrCat(named_.path(), ": took the training data's mean for ",
                                    Counted(gaps, "empty cell"), " in ", QuotedList(filled), "."));
  }

 private:
  // Before scaling.
  double NumberOf(Route& route, int64_t row, absl::string_view cell) {
    const Feature& feature = *route.feature;
    if (feature.part == CellPart::kAbsence) return table_.IsGap(row, route.column, cell) ? 1 : 0;
    if (feature.stand_in && table_.IsGap(row, route.column, cell)) {
      ++route.gaps;
      return *feature.stand_in;
    }
    if (feature.part == CellPart::kValue) return table_.Number(row, route.column, cell);
    if (std::exchange(dated_column_, route.column) != route.column) {
      days_ = table_.Days(row, route.column, cell, route.date_order);
    }
    if (!feature.is_scaled()) return PartOfDate(days_, feature.part);
    const double reach = kFarthestDate * std::abs(feature.deviation);
    return std::clamp(PartOfDate(days_, feature.part), feature.mean - reach, feature.mean + reach);
  }

  void WriteNumber(Route& route, int64_t row, absl::string_view cell, int64_t at) {
    Tensor& array = *route.place.array;
    const double value =
        (NumberOf(route, row, cell) - route.feature->mean) / route.feature->deviation;
    if (array.dtype() == kFloat32 && std::abs(value) <= std::numeric_limits<float>::max()) {
      array.mutable_data<float>()[at] = static_cast<float>(value);  // The usual case, quickly.
      return;
    }
    array.Set(at, value);
    const double kept = array.DoubleAt(at);
    if (IsFloat(array.dtype()) ? std::isfinite(kept)
                               : kept == value && std::abs(value) < kMostExactWhole)
      return;
    Refuse(table_.Place(row, route.column), " holds ", Quoted(table_.Text(row, route.column, cell)),
           ", which does not fit the model's ", NameOf(array.dtype()), ".");
  }

  // Nothing for a cell that gets the stand-in.
  std::optional<int64_t> CodeOf(Route& route, int64_t row, absl::string_view cell) const {
    const bool has_stand_in = route.feature->stand_in.has_value();
    if (has_stand_in && cell.empty() && table_.IsGap(row, route.column, cell)) return std::nullopt;
    const std::string word = table_.Word(row, route.column, cell);
    if (!has_stand_in) {
      return Locating([&] { return table_.Place(row, route.column); },
                      [&] { return route.coder.NumberOf(word); });
    }
    const std::optional<int64_t> code = route.coder.Find(word);
    if (!code && !IsMissing(word) && route.strangers++ == 0) {
      route.first_stranger = {.word = word, .row = row};
    }
    return code;
  }

  void WriteWord(Route& route, int64_t row, absl::string_view cell, int64_t at) const {
    const std::optional<int64_t> code = CodeOf(route, row, cell);
    Tensor& array = *route.place.array;
    if (route.place.is_number) {
      array.mutable_data<int32_t>()[at] = static_cast<int32_t>(code.value_or(-1));
    } else if (!route.feature->one_hot) {
      array.Set(at, code ? static_cast<double>(*code) : route.feature->stand_in.value_or(0));
    } else if (code) {
      array.Set(at + *code, 1);
    }
  }

  std::string WarningOfStrangers(const Route& route) const {
    const WordCount& first = route.first_stranger;
    return absl::StrCat(
        named_.path(), ": ", table_.Place(first.row, route.column), " holds ", Quoted(first.word),
        ", which the model does not know. It counts as an empty cell",
        route.strangers > 1 ? absl::StrCat(", as do ", route.strangers - 1, " more.") : ".",
        DidYouMean(first.word, route.feature->words));
  }

  const NamedTable& named_;
  const Table& table_;
  std::vector<Route> routes_;
  size_t dated_column_ = 0;  // That of `days_`, which all parts of a date share.
  double days_ = 0;
};

}  // namespace

NamedSamples EncodeTables(absl::Span<const NamedTable> tables, const Preparation& preparation,
                          absl::Span<const std::string> inputs, RowIds& ids, Warnings& warnings) {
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
  ids.cells.reserve(rows * ids.columns.size());
  int64_t sample = 0;
  for (const NamedTable& named : tables) {
    const Table& table = named.table();
    Encoder encoder(named, routes);
    std::vector<std::optional<size_t>> id_places;
    for (const std::string& name : ids.columns) id_places.push_back(named.Seek(name));
    About(named.path(), [&] {
      table.ForEachRow([&](int64_t row, Cells cells) {
        encoder.Write(row, cells, sample++);
        for (const std::optional<size_t>& place : id_places) {
          ids.cells.push_back(place ? table.Text(row, *place, cells[*place]) : "");
        }
      });
    });
    encoder.Warn(warnings);
  }
  return arrays;
}

}  // namespace flatgrad::runtime
