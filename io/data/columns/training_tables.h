// What training finds in the columns of one or more tables. Internal; bad data is refused
// (refusal.h). A column is known by its place in the first table.
#pragma once

#include <map>

#include "io/data/columns/columns.h"
#include "io/data/task/words.h"

namespace flatgrad::runtime {

using Places = std::vector<size_t>;

template <typename Test>
Places Without(Places places, const Test& test) {
  std::erase_if(places, test);
  return places;
}

class TrainingTables {
 public:
  // Samples that `split` holds out have no say in the scaling.
  TrainingTables(absl::Span<const NamedTable> tables, const ValidationSplit& split);

  const NamedTable& first() const { return tables_[0]; }
  int64_t rows() const { return rows_; }
  const std::string& Name(size_t place) const { return first().names()[place]; }
  const ColumnFacts& Facts(size_t place) const { return first().table().columns()[place]; }
  // `d.csv: column "width"`, to start a message.
  std::string Where(size_t place) const;

  std::vector<std::string> NamesAt(const Places& places) const;
  Places OfWords(const Places& places) const;

  // A column of text that is mostly empty or hardly repeats between "NA"s, or that says the same in
  // every row.
  bool HoldsRemarks(size_t place);
  // A column of text that mostly says "NA" or the like, or nothing.
  bool IsMostlyMissing(size_t place) const;
  bool HoldsDates(size_t place);
  bool IsNamedLikeAnId(size_t place) const;
  // On weaker grounds: it counts the rows, or has a name such as "CUSTOMERID".
  bool MayBeAKey(size_t place) const;
  // Whether it is surely an index, and so no feature and no label, whatever the model has room for.
  bool IsRowNumber(size_t place) const;
  // Of `places`, the one whose name marks it as the labels.
  std::optional<size_t> NamedLikeLabels(const Places& places) const;

  // Reads the tables once for all the `places` whose words are not known yet.
  void GatherWords(Places places);
  const WordCounts& Spellings(size_t place);
  const std::vector<std::string>& Words(size_t place, Merging merging);

  Feature NumberFeature(size_t place, bool scales);

  // Refuses dates, names, and numbers with units or among text, which would pass for a great many
  // categories.
  void RequireCategories(size_t place);
  // Of words that would be fed as their places, so that "CHF 10" and "EUR 5" become 0 and 1.
  void RequireNoAmounts(size_t place);
  // Of a column of numbers, names the first cell that is no whole one.
  void RequireWholeClasses(size_t place) const;

 private:
  bool IsUnnamed(size_t place) const;
  bool CountsRows(size_t place) const;
  void GatherMoments();

  const absl::Span<const NamedTable> tables_;
  const ValidationSplit split_;
  int64_t rows_ = 0;
  std::map<size_t, WordCounts> spellings_;
  std::map<std::pair<size_t, Merging>, std::vector<std::string>> words_;
  std::vector<std::vector<Moments>> moments_;  // By table and column, once they are needed.
};

// The columns of the labels, where the user names none: those that `stored` has, or else the
// likeliest of `open`. The `empty` ones hold no cell.
std::pair<Places, Basis> FindTargets(TrainingTables& tables, const Task& task,
                                     const Preparation& stored, const Places& open,
                                     const Places& empty, Warnings& warnings);

}  // namespace flatgrad::runtime
