// Makes features of all that a table can tell, for a model that is yet to be built around them.
#include <algorithm>
#include <cmath>

#include "io/data/columns/training_tables.h"

namespace flatgrad::runtime {
namespace {

// Each has a row of weights, and a batch has a 0 or 1 for each. Rarer ones count as empty cells.
constexpr size_t kMostCategories = 1000;

// A date's place in a cycle is a feature if the dates go round it at least once. Evenly spread ones
// then have a deviation of 0.29 of its length.
struct DateCycle {
  CellPart sine;
  CellPart cosine;
  double days;
};
constexpr DateCycle kCycles[] = {{CellPart::kYearSine, CellPart::kYearCosine, 365},
                                 {CellPart::kWeekSine, CellPart::kWeekCosine, 7},
                                 {CellPart::kDaySine, CellPart::kDayCosine, 1}};
constexpr double kDeviationOfATurn = 0.28;

class FeatureMaker {
 public:
  FeatureMaker(TrainingTables& tables, bool scales, Warnings& warnings)
      : tables_(tables), scales_(scales), warnings_(warnings) {}

  void AddNumbers(size_t place) {
    const Reading reading = tables_.TrainedOn(place);
    if (reading.moments.variance() > 0) features_.push_back(tables_.FilledFeature(place, scales_));
    if (reading.moments.count() > 0) AddAbsence(place);
  }

  void AddDates(size_t place) {
    const Reading reading = tables_.TrainedOn(place);
    const double deviation = std::sqrt(reading.moments.variance());
    // No model could learn from days since 1970 as they are.
    const Feature days = tables_.FilledFeature(place, /*scales=*/true);
    if (deviation > 0) features_.push_back(days);
    for (const DateCycle& cycle : kCycles) {
      if (deviation < kDeviationOfATurn * cycle.days || (cycle.days == 1 && reading.is_whole)) {
        continue;
      }
      for (const CellPart part : {cycle.sine, cycle.cosine}) {
        features_.push_back(
            {.column = days.column, .part = part, .date_order = days.date_order, .stand_in = 0});
      }
    }
    AddAbsence(place);
  }

  void AddCategories(size_t place) {
    WordCounts words = Merged(tables_.Spellings(place), Merging::kNoGaps);
    if (words.empty() || (words.size() == 1 && words[0].count == tables_.rows())) return;
    Feature feature = tables_.WordFeature(place, Merging::kNoGaps, /*one_hot=*/true);
    WarnOfSpellings(tables_.Spellings(place), feature.words, tables_.Where(place), warnings_);
    if (words.size() > kMostCategories) {
      std::ranges::stable_sort(words, std::greater(), &WordCount::count);
      words.resize(kMostCategories);
      feature.words = WordsOf(Merged(words, Merging::kNone));
    }
    feature.stand_in = 0;
    features_.push_back(std::move(feature));
  }

  std::vector<Feature> Finish() && { return std::move(features_); }

 private:
  // That a cell is empty often says something itself.
  void AddAbsence(size_t place) {
    if (!tables_.HasGaps(place)) return;
    features_.push_back({.column = tables_.Name(place), .part = CellPart::kAbsence});
  }

  TrainingTables& tables_;
  const bool scales_;
  Warnings& warnings_;
  std::vector<Feature> features_;
};

}  // namespace

std::vector<Feature> OwnFeatures(TrainingTables& tables, const Places& places,
                                 const Places& categories, bool scales, Warnings& warnings) {
  FeatureMaker maker(tables, scales, warnings);
  for (const size_t place : places) {
    const ColumnFacts& facts = tables.Facts(place);
    if (std::ranges::count(categories, place) > 0) {
      maker.AddCategories(place);
    } else if (facts.holds_dates()) {
      maker.AddDates(place);
    } else if (tables.IsRowNumber(place) || (places.size() > 1 && tables.IsKey(place))) {
      continue;
    } else if (NamesAnId(facts.name) && facts.is_whole) {
      if (!tables.HardlyRepeats(place)) maker.AddCategories(place);
    } else if (!facts.holds_words()) {
      maker.AddNumbers(place);
    } else {
      tables.RequireNoMeasurements(place);
      tables.RequireNoAmounts(place);
      if (!tables.HardlyRepeats(place)) maker.AddCategories(place);
    }
  }
  return std::move(maker).Finish();
}

}  // namespace flatgrad::runtime
