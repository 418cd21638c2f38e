// What training finds in the columns of one or more tables. Internal; bad data is refused
// (refusal.h). A column is known by its place in the first table.
#pragma once

#include <map>

#include "io/data/columns/columns.h"
#include "io/data/tables/readings.h"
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
  TrainingTables(absl::Span<NamedTable> tables, const ValidationSplit& split);

  const NamedTable& first() const { return tables_[0]; }
  int64_t rows() const { return rows_; }
  const std::string& Name(size_t place) const { return first().names()[place]; }
  const ColumnFacts& Facts(size_t place) const { return first().table().columns()[place]; }
  // `d.csv: column "width"`, to start a message.
  std::string Where(size_t place) const;

  // As NamedTable::SkipUnlabelled, for all the tables.
  void SkipUnlabelled(const Places& targets, absl::Span<const std::string> classes,
                      Warnings& warnings);

  std::vector<std::string> NamesAt(const Places& places) const;
  Places OfWords(const Places& places) const;

  // A column of text that is mostly empty or hardly repeats between "NA"s, or that says the same in
  // every row.
  bool HoldsRemarks(size_t place);
  // A column of text that mostly says "NA" or the like, or nothing.
  bool IsMostlyMissing(size_t place) const;
  // As names, remarks and the ids of rows do, unlike those of shops.
  bool HardlyRepeats(size_t place);
  // Whether some cell of a column of numbers or dates has none.
  bool HasGaps(size_t place) const;
  bool IsNamedLikeAnId(size_t place) const;
  // On weaker grounds: it counts the rows, or has a name such as "CUSTOMERID".
  bool MayBeAKey(size_t place) const;
  // Whether it is surely an index, and so no feature and no label, whatever the model has room for.
  bool IsRowNumber(size_t place) const;
  // Whether it is the first or is named like a key, and no two of its cells are the same where that
  // cannot be chance.
  bool IsKey(size_t place);
  // Of `places`, the one whose name marks it as the labels.
  std::optional<size_t> NamedLikeLabels(const Places& places) const;

  // Reads the tables once for all the `places` whose words are not known yet.
  void GatherWords(Places places);
  const WordCounts& Spellings(size_t place);
  const std::vector<std::string>& Words(size_t place, Merging merging);

  // The column's numbers, or its dates as days, in the rows that are not held out.
  Reading TrainedOn(size_t place);

  Feature NumberFeature(size_t place, bool scales);
  Feature WordFeature(size_t place, Merging merging, bool one_hot);
  // Of numbers or dates, with their mean as the stand-in.
  Feature FilledFeature(size_t place, bool scales);
  // For a gap among words that are fed as their places: the share of the second of two, or else the
  // place of the commonest.
  double UsualWord(size_t place, absl::Span<const std::string> words);

  // Refuses numbers with units or among text, which would pass for a great many categories.
  void RequireNoMeasurements(size_t place);
  // Refuses those, and also names and other text that hardly repeats.
  void RequireCategories(size_t place);
  // Of words that would be fed as their places, so that "CHF 10" and "EUR 5" become 0 and 1.
  void RequireNoAmounts(size_t place);
  // Of a column of numbers, names the first cell that is no whole one.
  void RequireWholeClasses(size_t place) const;

 private:
  bool CountsRows(size_t place) const;
  DateOrder OrderOfDates(size_t place) const;
  std::vector<Reading> ReadTrainedOn(const NamedTable& named, const std::vector<bool>& held_out,
                                     int64_t first_sample, bool with_dates) const;

  const absl::Span<NamedTable> tables_;
  const ValidationSplit split_;
  int64_t rows_ = 0;
  std::map<size_t, WordCounts> spellings_;
  std::map<std::pair<size_t, Merging>, std::vector<std::string>> words_;
  std::vector<std::vector<Reading>> readings_;  // By table and column, once they are needed.
  bool has_read_dates_ = false;
};

// Of `places`, for a model that will be built to fit them. Ids, names, remarks and what never
// varies give none. `categories` are those that the user names so.
std::vector<Feature> OwnFeatures(TrainingTables& tables, const Places& places,
                                 const Places& categories, bool scales, Warnings& warnings);

// The columns of the labels, where the user names none: those that `stored` has, or else the
// likeliest of `open`. The `empty` ones hold no cell.
std::pair<Places, Basis> FindTargets(TrainingTables& tables, const Task& task,
                                     const Preparation& stored, const Places& open,
                                     const Places& empty, Warnings& warnings);

}  // namespace flatgrad::runtime
