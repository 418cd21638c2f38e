#include "io/data/columns/ids.h"

#include <set>

namespace flatgrad::runtime {
namespace {

std::set<size_t> LikelyIds(const NamedTable& table, const Preparation& preparation) {
  std::set<size_t> places;
  for (const std::string& name : preparation.ids) {
    if (const std::optional<size_t> place = table.Seek(name)) places.insert(*place);
  }
  const std::vector<ColumnFacts>& columns = table.table().columns();
  for (size_t place = 0; place < columns.size(); ++place) {
    const bool is_index = place == 0 && table.IsUnnamed(place);
    if (!columns[place].is_empty() && (is_index || NamesAnId(columns[place].name))) {
      places.insert(place);
    }
  }
  for (const Feature& target : preparation.targets()) {
    if (const std::optional<size_t> place = table.Seek(target.column)) places.erase(*place);
  }
  return places;
}

}  // namespace

RowIds FindIds(const NamedTable& table, const Preparation& preparation,
               const DataOptions& options) {
  std::set<size_t> places;
  for (const std::string& name : options.ids) places.insert(table.Chosen(name));
  if (places.empty()) {
    places = LikelyIds(table, preparation);
    for (const std::string& name : options.ignored) {
      if (const std::optional<size_t> place = table.SeekChosen(name)) places.erase(*place);
    }
  }
  RowIds ids;
  for (const size_t place : places) {
    ids.columns.push_back(table.names()[place]);
    ids.headings.push_back(table.table().has_header() ? table.table().columns()[place].name
                                                      : table.names()[place]);
  }
  return ids;
}

}  // namespace flatgrad::runtime
