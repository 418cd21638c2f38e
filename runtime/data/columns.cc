#include "flatgrad/runtime/data/columns.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/runtime/wording.h"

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
  std::ranges::sort(names, {}, [&](const std::string& name) { return places[name]; });
  return names;
}

Table OpenTable(const Source& source, const DataOptions& options,
                absl::Span<const std::string> expected) {
  return About(source.path, [&] {
    return Table(source.bytes,
                 {options.encoding, options.separator, options.decimal, options.header_row},
                 expected);
  });
}

// Where one feature's cells come from, and where they go.
struct Route {
  const Feature* feature;
  WordCoder coder;
  Tensor* array;
  int64_t offset;  // In a sample.
  int64_t stride;
  size_t column = 0;

  void Write(const Table& table, int64_t row, absl::string_view cell, int64_t sample) const {
    const int64_t at = sample * stride + offset;
    if (!feature->words.empty()) {
      const std::string word = table.Word(row, column, cell);
      return Locating([&] { return table.Place(row, column); },
                      [&] { coder.Write(word, *array, at); });
    }
    const double value = (table.Number(row, column, cell) - feature->mean) / feature->deviation;
    array->Set(at, value);
    const double kept = array->DoubleAt(at);
    if (IsFloat(array->dtype()) ? std::isfinite(kept) : kept == value) return;
    Refuse(table.Place(row, column), " holds ", Quoted(cell), ", which does not fit the model's ",
           NameOf(array->dtype()), ".");
  }
};

}  // namespace

NamedTable::NamedTable(const Source& source, const DataOptions& options,
                       const Preparation& preparation, absl::Span<const std::string> inputs,
                       Warnings* warnings)
    : path_(source.path), table_(OpenTable(source, options, ColumnsOf(preparation, inputs))) {
  const size_t width = table_.columns().size();
  const std::vector<std::string> expected = ColumnsOf(preparation, inputs);
  const auto is_unnamed = [](const std::string& name) { return absl::StartsWith(name, "#"); };
  const bool by_place = !table_.has_header() || std::ranges::all_of(preparation.header, is_unnamed);
  for (size_t index = 0; index < width; ++index) {
    std::string name = table_.columns()[index].name;
    if (by_place && width == expected.size()) {
      name = expected[index];
    } else if (by_place && width == preparation.header.size()) {
      name = preparation.header[index];
    }
    if (name.empty() || places_.contains(name)) name = absl::StrCat("#", index + 1);
    places_.emplace(name, index);
    names_.push_back(std::move(name));
  }
  Require(table_.has_header() || expected.empty() || width == expected.size() ||
              width == preparation.header.size(),
          path_, ": it has ", width, " columns and no header, but the model needs these ",
          expected.size(), ": ", QuotedList(expected), ".");
  for (size_t index = 0; index < width; ++index) places_.emplace(Folded(names_[index]), index);
  if (table_.units_row() > 0 && warnings != nullptr) {
    warnings->push_back(absl::StrCat(path_, ": skipped row ", table_.units_row(),
                                     ", which is below the header and holds no number."));
  }
}

size_t NamedTable::Find(const std::string& name) const {
  for (const std::string& key : {Composed(name), Folded(name)}) {
    if (const auto found = places_.find(key); found != places_.end()) return found->second;
  }
  Refuse(path_, ": it has no column ", Quoted(name), ".", DidYouMeanOneOf(name, names_),
         " Its columns are ", QuotedList(names_), ".");
}

std::string SpellingKey(const std::string& word) {
  constexpr int64_t kShortestWord =
      4;  // "a" and "A" may well be two classes, as may "Aa" and "AA".
  const std::string key = Folded(absl::StripSuffix(word, "."));
  const auto starts_letter = [](char byte) { return (byte & 0xC0) != 0x80; };
  return std::ranges::count_if(key, starts_letter) < kShortestWord ? word : key;
}

WordCoder::WordCoder(const Feature& feature) : feature_(feature) {
  const int64_t count = std::ssize(feature.words);
  for (int64_t code = 0; code < count; ++code) codes_.emplace(feature.words[code], code);
  for (int64_t code = 0; code < count; ++code)
    codes_.emplace(SpellingKey(feature.words[code]), code);
}

void WordCoder::Write(const std::string& word, Tensor& array, int64_t offset) const {
  auto found = codes_.find(word);
  if (found == codes_.end()) found = codes_.find(SpellingKey(word));
  if (found == codes_.end()) {
    Refuse("the training data had no ", Quoted(word), ", but ", QuotedList(feature_.words), ".",
           DidYouMeanOneOf(word, feature_.words));
  }
  if (feature_.one_hot) return array.Set(offset + found->second, 1);
  array.Set(offset, static_cast<double>(found->second));
}

NamedTensors EncodeTables(absl::Span<const NamedTable> tables, const Preparation& preparation,
                          absl::Span<const std::string> inputs) {
  int64_t rows = 0;
  for (const NamedTable& named : tables) rows += named.table().rows();
  NamedTensors arrays;
  std::vector<Route> routes;
  for (const auto& [name, input] : preparation.columns) {
    if (std::ranges::count(inputs, name) == 0) continue;
    Tensor& array = arrays[name] = Tensor::Zeros(input.Batch(rows));
    int64_t offset = 0;
    for (const Feature& feature : input.features) {
      routes.push_back({&feature, WordCoder(feature), &array, offset, input.sample.size()});
      offset += feature.width();
    }
  }
  int64_t sample = 0;
  for (const NamedTable& named : tables) {
    for (Route& route : routes) route.column = named.Find(route.feature->column);
    About(named.path(), [&] {
      named.table().ForEachRow([&](int64_t row, Cells cells) {
        if (sample == rows) Refuse("it changed while it was read.");
        for (const Route& route : routes)
          route.Write(named.table(), row, cells[route.column], sample);
        ++sample;
      });
    });
  }
  return arrays;
}

}  // namespace flatgrad::runtime
