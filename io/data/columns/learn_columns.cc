// Decides which of a table's columns feed which input, and how.
#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/joined.h"
#include "base/wording.h"
#include "io/data/columns/training_tables.h"
#include "io/data/tables/cell.h"
#include "io/data/task/classes.h"

namespace flatgrad::runtime {
namespace {

// A column with so many words, or more, gets a 0 or 1 for each. They are tried in this order: only
// yes-or-no columns are one number; none is; all are. A date is one number, but for the second try.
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
  Learner(absl::Span<NamedTable> tables, const Task& task, const DataOptions& options, bool trains,
          Warnings& warnings)
      : tables_(tables, options.split),
        task_(task),
        options_(options),
        trains_(trains),
        warnings_(warnings) {
    Require(!trains || options.scaling.empty() || options.scaling == "standard" ||
                options.scaling == "none",
            "a table's scaling is standard or none, not ", Quoted(options.scaling), ".");
    targets_ = Chosen(options.targets);
    ids_ = Chosen(options.ids);
    ignored_ = Joined(Chosen(options.ignored), ids_);
    categories_ = Chosen(options.categories);
    for (size_t place = 0; place < tables_.first().names().size(); ++place) {
      if (std::ranges::count(ignored_, place) == 0)
        (Facts(place).is_empty() ? empty_ : open_).push_back(place);
    }
    GatherWords();
  }

  void Learn(Preparation& preparation) {
    if (task_.labels) {
      Basis basis{Authority::kUser};
      if (targets_.empty()) {
        std::tie(targets_, basis) =
            FindTargets(tables_, task_, preparation, open_, empty_, warnings_);
      }
      if (!task_.features.empty()) SkipUnlabelled(basis);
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
      preparation.columns[slot.name] = task_.builds ? OwnInput(slot) : Features(slot);
    }
    if (trains_ && (preparation.header.empty() || !ids_.empty()))
      preparation.ids = Ids(preparation);
    if (preparation.header.empty()) preparation.header = tables_.first().names();
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseTable(const Pieces&... pieces) const {
    Refuse(tables_.first().path(), ": ", pieces...);
  }

  const ColumnFacts& Facts(size_t place) const { return tables_.Facts(place); }
  Places Chosen(absl::Span<const std::string> names) const {
    Places places;
    for (const std::string& name : names) places.push_back(tables_.first().Chosen(name));
    return places;
  }
  bool IsCategory(size_t place) const { return std::ranges::count(categories_, place) > 0; }

  // In one pass.
  void GatherWords() {
    tables_.GatherWords(Without(open_, [&](size_t place) {
      return !IsCategory(place) && (!Facts(place).holds_words() || Facts(place).holds_dates());
    }));
  }

  void SkipUnlabelled(const Basis& basis) {
    for (const size_t place : targets_) {
      Require(!Facts(place).is_empty(), tables_.Where(place), " is empty. Fill in the labels.");
    }
    // Where the model has a say in the classes, it also decides whether "NA" is one.
    const size_t first = targets_[0];
    const bool keeps_words =
        Facts(first).holds_words() && (!task_.builds || AreCodes(tables_.Spellings(first)));
    const int64_t rows = tables_.rows();
    std::vector<std::string> classes;
    if (keeps_words) classes = WordsOf(tables_.Spellings(first));
    tables_.SkipUnlabelled(targets_, classes, warnings_);
    Require(2 * tables_.rows() >= rows || basis.authority == Authority::kUser ||
                tables_.NamedLikeLabels(targets_),
            tables_.Where(first), " is taken for the labels, but most of its cells are empty. ",
            "Name the labels' column with --target.");
    // A column may have had cells only in those rows.
    std::erase_if(open_, [&](size_t place) { return Facts(place).is_empty(); });
    GatherWords();
  }

  // The user's, or else the columns that are left out and differ in every row.
  std::vector<std::string> Ids(const Preparation& preparation) {
    if (!ids_.empty()) return tables_.NamesAt(ids_);
    absl::flat_hash_set<std::string> used;
    for (const auto& [name, input] : preparation.columns) {
      for (const Feature& feature : input.features) used.insert(feature.column);
    }
    const Places unused = Without(open_, [&](size_t place) {
      return used.contains(tables_.Name(place)) || Facts(place).holds_dates();
    });
    const Places named = Without(unused, [&](size_t place) {
      return !NamesAnId(Facts(place).name) && !tables_.IsKey(place);
    });
    if (!named.empty() || unused.empty() || unused[0] != 0) return tables_.NamesAt(named);
    // Names come first, and remarks later.
    const bool has_names =
        Facts(0).holds_words() && 2 * std::ssize(tables_.Spellings(0)) > tables_.rows();
    return has_names && !tables_.first().IsUnnamed(0) ? tables_.NamesAt({0})
                                                      : std::vector<std::string>();
  }

  // With no model to ask: are the labels whole numbers that are few and repeat?
  bool LookLikeClasses(size_t place) {
    constexpr int64_t kMostGrades = 12;
    if (!Facts(place).is_whole) return false;
    const int64_t kinds = std::ssize(tables_.Spellings(place));
    const std::string key = NameKey(tables_.Name(place));
    if (key == "class" || absl::StartsWith(key, "label"))
      return 5 * kinds <= tables_.rows() || kinds == 2;
    return kinds == 2 || (kinds <= kMostGrades && 5 * kinds <= tables_.rows());
  }

  bool HoldsClasses(const Slot& labels, size_t place) {
    if (Facts(place).holds_words() || IsCategory(place) || labels.width() > 1) return true;
    if (task_.has_classes) return *task_.has_classes;
    if (task_.builds) return LookLikeClasses(place);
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
        !AsksOtherwise(std::ranges::any_of(input.features, [](const Feature& feature) {
          return feature.part == CellPart::kValue && feature.is_scaled();
        }))) {
      return;
    }
    for (Feature& feature : input.features) {
      if (!feature.words.empty() || feature.part != CellPart::kValue) continue;
      feature = NumberFeature(slot, tables_.first().Find(feature.column));
    }
    input.basis = ScalingBasis(slot);
  }

  // Only training tells what may stand in a gap, and no whole number is safe to look up.
  bool Fills(const Slot& slot) const { return trains_ && slot.takes_floats(); }

  Feature NumberFeature(const Slot& slot, size_t place) {
    return Fills(slot) ? tables_.FilledFeature(place, Scales(slot))
                       : tables_.NumberFeature(place, /*scales=*/false);
  }

  bool GoesAsWords(const Slot& slot, size_t place, size_t one_hot_from) const {
    if (IsCategory(place)) return true;
    return Facts(place).holds_dates() ? !Fills(slot) || one_hot_from == 1
                                      : Facts(place).holds_words();
  }

  std::vector<Feature> FeaturesAt(const Slot& slot, const Places& places, size_t one_hot_from,
                                  Merging merging) {
    std::vector<Feature> features;
    for (const size_t place : places) {
      if (!GoesAsWords(slot, place, one_hot_from)) {
        features.push_back(NumberFeature(slot, place));
        continue;
      }
      const size_t words = tables_.Words(place, merging).size();
      Feature& feature = features.emplace_back(
          tables_.WordFeature(place, merging, slot.takes_floats() && words >= one_hot_from));
      if (Fills(slot)) {
        feature.stand_in = feature.one_hot ? 0 : tables_.UsualWord(place, feature.words);
      }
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
      for (const Merging merging : {Merging::kLikely, Merging::kNone, Merging::kNoGaps}) {
        auto input = Fitted(slot, FeaturesAt(slot, places, one_hot_from, merging));
        if (!input) continue;
        for (const size_t place : places) {
          if (!GoesAsWords(slot, place, one_hot_from)) continue;
          if (slot.takes_floats() && tables_.Words(place, merging).size() < one_hot_from) {
            tables_.RequireNoAmounts(place);
          }
          if (!IsCategory(place)) tables_.RequireCategories(place);
          WarnOfSpellings(tables_.Spellings(place), tables_.Words(place, merging),
                          tables_.Where(place), warnings_);
        }
        input->basis = ScalingBasis(slot);
        return input;
      }
    }
    return std::nullopt;
  }

  ColumnInput OwnInput(const Slot& slot) {
    std::optional<ColumnInput> input =
        Fitted(slot, OwnFeatures(tables_, open_, categories_, Scales(slot), warnings_));
    if (!input) {
      RefuseTable("no column is left to learn ", QuotedList(tables_.NamesAt(targets_)), " from",
                  open_.empty() ? "." : ". These are ids or remarks, or never vary: ",
                  QuotedList(tables_.NamesAt(open_)), open_.empty() ? "" : ".");
    }
    input->basis = ScalingBasis(slot);
    return *std::move(input);
  }

  ColumnInput Features(const Slot& slot) {
    const Places offered = PlacesFor(slot);
    // An embedding may well look rows up by their numbers.
    const Places all = Without(offered, [&](size_t place) {
      return slot.takes_floats() && task_.features.size() == 1 && tables_.IsRowNumber(place);
    });
    const Places telling = Without(all, [&](size_t place) {
      if (IsCategory(place)) return false;
      return tables_.IsNamedLikeAnId(place) || Facts(place).holds_dates() ||
             tables_.HoldsRemarks(place) ||
             (Facts(place).holds_words() && tables_.rows() > 2 &&
              std::ssize(tables_.Spellings(place)) >= tables_.rows());
    });
    const Places full =
        Without(telling, [&](size_t place) { return tables_.IsMostlyMissing(place); });
    const Places bare = Without(full, [&](size_t place) {
      return (place == 0 && tables_.MayBeAKey(place)) ||
             (!task_.labels && tables_.NamedLikeLabels({place}));
    });
    const Places dated = Without(all, [&](size_t place) {
      return !Facts(place).holds_dates() && !std::ranges::binary_search(full, place);
    });
    for (const Places& places : {full, telling, bare, dated, all}) {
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
  Places ids_;
  Places ignored_;  // The ids too.
  Places categories_;
  Places empty_;
  Places open_;  // Those that are not empty, taken or left out.
};

}  // namespace

void LearnColumns(absl::Span<NamedTable> tables, const Task& task, const DataOptions& options,
                  bool trains, Preparation& preparation, Warnings& warnings) {
  Learner(tables, task, options, trains, warnings).Learn(preparation);
}

}  // namespace flatgrad::runtime
