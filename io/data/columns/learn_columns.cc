// Decides which of a table's columns feed which input, and how.
#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/wording.h"
#include "io/data/columns/training_tables.h"
#include "io/data/tables/cell.h"
#include "io/data/task/classes.h"

namespace flatgrad::runtime {
namespace {

// A column with so many words, or more, gets a 0 or 1 for each. They are tried in this order: only
// yes-or-no columns are one number; none is; all are.
constexpr size_t kOneHotFrom[] = {3, 1, std::numeric_limits<size_t>::max()};

int64_t WidthOf(absl::Span<const Feature> features) {
  int64_t width = 0;
  for (const Feature& feature : features) width += feature.width();
  return width;
}

std::optional<ColumnInput> Fitted(const Slot& slot, std::vector<Feature> features) {
  const int64_t width = WidthOf(features);
  Shape shape = slot.shape.value_or(Shape{kAnySize});
  if (const auto open = std::ranges::find(shape, kAnySize); open != shape.end()) {
    std::ranges::replace(shape, kAnySize, 1);
    *open = width / std::max<int64_t>(ElementCount(shape), 1);
  }
  if (width == 0 || ElementCount(shape) != width) return std::nullopt;
  return ColumnInput{{slot.dtype.value_or(kFloat32), shape}, std::move(features)};
}

class Learner {
 public:
  Learner(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
          bool trains, Warnings& warnings)
      : tables_(tables, options.split),
        task_(task),
        options_(options),
        trains_(trains),
        warnings_(warnings) {
    Require(!trains || options.scaling.empty() || options.scaling == "standard" ||
                options.scaling == "none",
            "a table's scaling is standard or none, not ", Quoted(options.scaling), ".");
    for (const std::string& name : options.targets) targets_.push_back(Chosen(name));
    for (const std::string& name : options.ignored) ignored_.push_back(Chosen(name));
    for (size_t place = 0; place < tables_.first().names().size(); ++place) {
      if (std::ranges::count(ignored_, place) == 0)
        (Facts(place).is_empty() ? empty_ : open_).push_back(place);
    }
    tables_.GatherWords(tables_.OfWords(open_));
  }

  void Learn(Preparation& preparation) {
    if (task_.labels) {
      Basis basis{Authority::kUser};
      if (targets_.empty()) {
        std::tie(targets_, basis) =
            FindTargets(tables_, task_, preparation, open_, empty_, warnings_);
      }
      ColumnInput input = Labels(*task_.labels, preparation.targets());
      input.basis = basis;
      preparation.columns[preparation.labels = task_.labels->name] = std::move(input);
    }
    for (const size_t place : targets_) std::erase(open_, place);
    for (const Slot& slot : task_.features) {
      const auto stored = preparation.columns.find(slot.name);
      if (stored != preparation.columns.end() && IsStillWanted(stored->second)) {
        Rescale(slot, stored->second);
        continue;
      }
      if (stored != preparation.columns.end()) preparation.header.clear();
      preparation.columns[slot.name] = Features(slot);
    }
    if (preparation.header.empty()) preparation.header = tables_.first().names();
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseTable(const Pieces&... pieces) const {
    Refuse(tables_.first().path(), ": ", pieces...);
  }

  const ColumnFacts& Facts(size_t place) const { return tables_.Facts(place); }
  // A column that the user names, or numbers.
  size_t Chosen(const std::string& name) const {
    const std::vector<std::string>& names = tables_.first().names();
    size_t number = 0;
    const bool is_number = std::ranges::count(names, name) == 0 && absl::SimpleAtoi(name, &number);
    return is_number && number >= 1 && number <= names.size() ? number - 1
                                                              : tables_.first().Find(name);
  }

  bool HoldsClasses(const Slot& labels, size_t place) {
    if (Facts(place).holds_words() || labels.width() > 1) return true;
    if (task_.has_classes) return *task_.has_classes;
    if (!task_.known_classes.empty()) return true;
    if (!task_.attaches) return false;
    if (task_.prediction_width > 1) return true;
    // One output: are they two classes, but for a slip?
    const ColumnFacts& facts = Facts(place);
    if (task_.ends_in_probabilities && facts.is_whole && tables_.Spellings(place).size() <= 3)
      return true;
    if (facts.numbers > facts.zeros + facts.ones + 1) return false;
    const WordCounts& spellings = tables_.Spellings(place);
    int64_t others = 0;
    for (const WordCount& each : spellings)
      others += each.word == "0" || each.word == "1" ? 0 : each.count;
    constexpr int64_t kEnoughRows = 20;
    return others == 0 ? spellings.size() == 2
                       : others == 1 && spellings.size() == 3 && tables_.rows() >= kEnoughRows;
  }

  ColumnInput Classes(size_t place) {
    if (task_.has_classes == false) {
      Refuse(tables_.Where(place), " holds words, but a squared error needs numbers.");
    }
    tables_.RequireWholeClasses(place);
    // An output for each word is proof enough that they are classes.
    if (std::ssize(tables_.Words(place, Merging::kLikely)) != task_.prediction_width)
      tables_.RequireCategories(place);
    WordCounts spellings = tables_.Spellings(place);
    // Where the classes are numbers, "n/a" is a bad cell, which encoding then names.
    if (!Facts(place).holds_words()) {
      std::erase_if(spellings, [](const WordCount& each) { return IsMissing(each.word); });
    }
    ColumnInput input = About(tables_.Where(place), [&] {
      return ClassInput(task_, tables_.Name(place), ClassesAmong(spellings, task_), warnings_);
    });
    WarnOfSpellings(spellings, input.features[0].words, tables_.Where(place), warnings_);
    return input;
  }

  // A model that is trained further keeps the units of its predictions, as they are in `stored`.
  ColumnInput Labels(const Slot& labels, absl::Span<const Feature> stored) {
    for (const size_t place : targets_) {
      Require(!Facts(place).is_empty(), tables_.Where(place), " is empty. Fill in the labels.");
    }
    if (targets_.size() == 1 && HoldsClasses(labels, targets_[0])) return Classes(targets_[0]);
    const bool may_scale = task_.is_linear_regression && task_.has_classes != true;
    const bool scales = may_scale && Scales(labels);
    std::vector<Feature> features;
    for (const size_t place : targets_) {
      const Feature* old = stored.size() == targets_.size() ? &stored[features.size()] : nullptr;
      const bool keeps = old != nullptr && old->words.empty() &&
                         NameKey(old->column) == NameKey(tables_.Name(place)) &&
                         !(may_scale && AsksOtherwise(old->is_scaled()));
      features.push_back(keeps ? *old : tables_.NumberFeature(place, scales));
    }
    if (std::optional<ColumnInput> input = Fitted(labels, std::move(features))) return *input;
    RefuseTable("input ", Quoted(labels.name), " takes ", labels.width(),
                " numbers, but the labels are ", QuotedList(tables_.NamesAt(targets_)),
                ". Name their columns with --target.");
  }

  bool Scales(const Slot& slot) const {
    return trains_ && (options_.scaling.empty() ? !slot.scales_itself : options_.scaling != "none");
  }

  Basis ScalingBasis(const Slot& slot) const {
    if (!options_.scaling.empty()) return {Authority::kUser};
    if (!slot.takes_floats()) return {Authority::kFile, "it takes whole numbers"};
    return slot.scales_itself ? slot.scales_itself->basis
                              : Basis{Authority::kGuess, "the default for a table"};
  }

  bool AsksOtherwise(bool is_scaled) const {
    return trains_ && !options_.scaling.empty() && is_scaled != (options_.scaling != "none");
  }

  // Unless the user takes one of its columns away.
  bool IsStillWanted(const ColumnInput& input) const {
    absl::flat_hash_set<std::string> taken;
    for (const Places* places : {&targets_, &ignored_}) {
      for (const size_t place : *places) taken.insert(tables_.Name(place));
    }
    return std::ranges::none_of(input.features, [&](const Feature& feature) {
      return taken.contains(tables_.Name(tables_.first().Find(feature.column)));
    });
  }

  void Rescale(const Slot& slot, ColumnInput& input) {
    if (!slot.takes_floats() ||
        !AsksOtherwise(std::ranges::any_of(input.features, &Feature::is_scaled))) {
      return;
    }
    for (Feature& feature : input.features) {
      if (!feature.words.empty()) continue;
      feature = tables_.NumberFeature(tables_.first().Find(feature.column), Scales(slot));
    }
    input.basis = ScalingBasis(slot);
  }

  std::vector<Feature> FeaturesAt(const Slot& slot, const Places& places, size_t one_hot_from,
                                  Merging merging) {
    std::vector<Feature> features;
    for (const size_t place : places) {
      if (!Facts(place).holds_words()) {
        features.push_back(tables_.NumberFeature(place, slot.takes_floats() && Scales(slot)));
        continue;
      }
      const std::vector<std::string>& words = tables_.Words(place, merging);
      features.push_back({.column = tables_.Name(place),
                          .words = words,
                          .one_hot = slot.takes_floats() && words.size() >= one_hot_from});
    }
    return features;
  }

  // With several inputs, each takes the columns that are named after it: x, or x1, x2, ...
  Places PlacesFor(const Slot& slot) const {
    Places places = open_;
    if (task_.features.size() == 1) return places;
    const std::string key = Folded(slot.name);
    if (const auto same = std::ranges::find(
            places, key, [&](size_t place) { return Folded(tables_.Name(place)); });
        same != places.end()) {
      return {*same};
    }
    std::erase_if(places, [&](size_t place) {
      const std::string name = Folded(tables_.Name(place));
      return !absl::StartsWith(name, key) || absl::ascii_isalpha(name[key.size()]);
    });
    if (!places.empty()) return places;
    RefuseTable("the model has several inputs, and no column's name starts with ",
                Quoted(slot.name),
                ". Rename the columns, or give each input a file of its own as NAME=FILE.");
  }

  // The first coding of the columns' words that fills the input.
  std::optional<ColumnInput> Filling(const Slot& slot, const Places& places) {
    for (const size_t one_hot_from : kOneHotFrom) {
      for (const Merging merging : {Merging::kLikely, Merging::kNone}) {
        auto input = Fitted(slot, FeaturesAt(slot, places, one_hot_from, merging));
        if (!input) continue;
        for (const size_t place : tables_.OfWords(places)) {
          if (slot.takes_floats() && tables_.Words(place, merging).size() < one_hot_from) {
            tables_.RequireNoAmounts(place);
          }
          tables_.RequireCategories(place);
          WarnOfSpellings(tables_.Spellings(place), tables_.Words(place, merging),
                          tables_.Where(place), warnings_);
        }
        input->basis = ScalingBasis(slot);
        return input;
      }
    }
    return std::nullopt;
  }

  ColumnInput Features(const Slot& slot) {
    const Places offered = PlacesFor(slot);
    // An embedding may well look rows up by their numbers.
    const Places all = Without(offered, [&](size_t place) {
      return slot.takes_floats() && task_.features.size() == 1 && tables_.IsRowNumber(place);
    });
    const Places telling = Without(all, [&](size_t place) {
      return tables_.IsNamedLikeAnId(place) || tables_.HoldsRemarks(place) ||
             tables_.HoldsDates(place) ||
             (Facts(place).holds_words() && tables_.rows() > 2 &&
              std::ssize(tables_.Spellings(place)) >= tables_.rows());
    });
    const Places full =
        Without(telling, [&](size_t place) { return tables_.IsMostlyMissing(place); });
    const Places bare = Without(full, [&](size_t place) {
      return (place == 0 && tables_.MayBeAKey(place)) ||
             (!task_.labels && tables_.NamedLikeLabels({place}));
    });
    for (const Places& places : {full, telling, bare, all}) {
      if (auto input = Filling(slot, places)) return *std::move(input);
    }
    const Places words = tables_.OfWords(telling);
    const Places left_out =
        Without(offered, [&](size_t place) { return std::ranges::binary_search(telling, place); });
    RefuseTable(
        "input ", Quoted(slot.name), " takes ", ToString(slot.shape.value_or(Shape())),
        " for each sample, but ", telling.size(),
        telling.size() == 1 ? " column is" : " columns are", " left for it",
        telling.empty() ? "" : ": ", QuotedList(tables_.NamesAt(telling)),
        words.empty()
            ? ""
            : absl::StrCat(". With a 0 or 1 for each word of ", QuotedList(tables_.NamesAt(words)),
                           " they are ", WidthOf(FeaturesAt(slot, telling, 1, Merging::kLikely)),
                           " numbers"),
        left_out.empty() ? ""
                         : absl::StrCat(". Taken for ids, dates or remarks: ",
                                        QuotedList(tables_.NamesAt(left_out))),
        ". Leave columns out with --ignore, or name the labels' with --target.");
  }

  TrainingTables tables_;
  const Task& task_;
  const DataOptions& options_;
  const bool trains_;
  Warnings& warnings_;
  Places targets_;
  Places ignored_;
  Places empty_;
  Places open_;  // Those that are not empty, taken or left out.
};

}  // namespace

void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  bool trains, Preparation& preparation, Warnings& warnings) {
  Learner(tables, task, options, trains, warnings).Learn(preparation);
}

}  // namespace flatgrad::runtime
