#include "flatgrad/runtime/data/learn_columns.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/graph/formats/tables/first_row.h"
#include "flatgrad/runtime/data/classes.h"
#include "flatgrad/runtime/data/training_tables.h"
#include "flatgrad/runtime/wording.h"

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

template <typename Test>
Places Without(Places places, const Test& test) {
  std::erase_if(places, test);
  return places;
}

class Learner {
 public:
  Learner(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
          bool trains, Warnings* warnings)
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
      if (!Facts(place).is_empty() && std::ranges::count(ignored_, place) == 0) {
        open_.push_back(place);
      }
    }
    tables_.GatherWords(OfWords(open_));
  }

  void Learn(Preparation& preparation) {
    if (task_.labels) {
      const Basis basis = targets_.empty() ? GuessTargets(preparation) : Basis{Authority::kUser};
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
      preparation.columns[slot.name] = Features(slot);
      if (task_.features.size() == 1 || preparation.header.empty()) {
        preparation.header = tables_.first().names();
      }
    }
    if (preparation.header.empty()) preparation.header = tables_.first().names();
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseTable(const Pieces&... pieces) const {
    Refuse(tables_.first().path(), ": ", pieces...);
  }

  const ColumnFacts& Facts(size_t place) const { return tables_.Facts(place); }
  std::string Key(size_t place) const { return NameKey(Facts(place).name); }

  Places OfWords(const Places& places) const {
    return Without(places, [&](size_t place) { return !Facts(place).holds_words(); });
  }

  std::vector<std::string> NamesAt(const Places& places) const {
    std::vector<std::string> names;
    for (const size_t place : places) names.push_back(tables_.Name(place));
    return names;
  }

  // A column that the user names, or numbers.
  size_t Chosen(const std::string& name) const {
    const std::vector<std::string>& names = tables_.first().names();
    size_t number = 0;
    const bool is_number = std::ranges::count(names, name) == 0 && absl::SimpleAtoi(name, &number);
    return is_number && number >= 1 && number <= names.size() ? number - 1
                                                              : tables_.first().Find(name);
  }

  // A column of text that is mostly empty, or says the same in every row.
  bool HoldsRemarks(size_t place) {
    return Facts(place).holds_words() && tables_.rows() > 1 &&
           ((tables_.Spellings(place).size() == 1 &&
             !ParseTruth(tables_.Spellings(place)[0].word)) ||
            2 * Facts(place).words < tables_.first().table().rows());
  }

  bool IsUnnamed(size_t place) const {
    return (Facts(place).name.empty() && tables_.first().table().has_header()) ||
           absl::StartsWith(Key(place), "unnamed: ");
  }

  bool IsNamedLikeAnId(size_t place) const {
    const std::string key = Key(place);
    return IsUnnamed(place) || key == "id" || key == "index" || key == "date" ||
           key == "timestamp" || absl::EndsWith(key, " id");
  }

  bool CountsRows(size_t place) const {
    return Facts(place).counts_rows && Facts(place).numbers > 3;
  }

  // It is no feature and no label, whatever the model has room for. pandas and R leave theirs
  // unnamed, and in any order once rows are shuffled.
  bool IsRowNumber(size_t place) const {
    const bool is_index =
        place == 0 && IsUnnamed(place) && Facts(place).is_whole && !Facts(place).holds_words();
    return is_index || (CountsRows(place) && IsNamedLikeAnId(place) && Key(place) != "date" &&
                        Key(place) != "timestamp");
  }

  std::optional<size_t> NamedLikeLabels(const Places& places) const {
    for (const char* name : kLabelNames) {
      const auto named = std::ranges::find(places, name, [&](size_t place) { return Key(place); });
      if (named != places.end()) return *named;
    }
    return std::nullopt;
  }

  // An empty column of labels is a table for running, and must not leave another in its place.
  void RequireLabelsAreFilledIn() const {
    Places empty;
    for (size_t place = 0; place < tables_.first().names().size(); ++place) {
      if (Facts(place).is_empty() && std::ranges::count(ignored_, place) == 0)
        empty.push_back(place);
    }
    if (NamedLikeLabels(open_)) return;
    if (const auto place = NamedLikeLabels(empty)) {
      Refuse(tables_.Where(*place),
             " is empty. Fill in the labels, or name their column with --target.");
    }
    if (empty.empty() || open_.empty() || empty.back() < open_.back() || warnings_ == nullptr)
      return;
    warnings_->push_back(absl::StrCat(tables_.Where(empty.back()),
                                      " is empty, so the labels are taken from another."));
  }

  Basis GuessTargets(const Preparation& preparation) {
    if (preparation.labels == task_.labels->name && !preparation.targets().empty() &&
        !task_.features.empty()) {
      for (const Feature& known : preparation.targets()) {
        targets_.push_back(tables_.first().Find(known.column));
      }
      return preparation.columns.at(preparation.labels).basis;
    }
    RequireLabelsAreFilledIn();
    absl::flat_hash_set<std::string> features;
    for (const Slot& slot : task_.features) {
      const auto stored = preparation.columns.find(slot.name);
      if (stored == preparation.columns.end()) continue;
      for (const Feature& feature : stored->second.features) features.insert(feature.column);
    }
    const Places usable = Without(open_, [&](size_t place) {
      return IsRowNumber(place) || features.contains(tables_.Name(place));
    });
    const bool fills_features = !task_.features.empty() && features.empty();
    const int64_t taken = fills_features ? task_.features[0].width() : 0;
    Places open = Without(
        usable, [&](size_t place) { return HoldsRemarks(place) && !NamedLikeLabels({place}); });
    // Labels of one class, or with gaps, look like remarks, and are then refused for what they are.
    if (open.empty() || MostNumbers({open.begin(), open.end() - 1}) < taken) open = usable;
    if (open.empty()) RefuseTable("no column is left for the labels.");
    const char* evidence = "";
    std::tie(targets_, evidence) = TargetsAmong(open, taken);
    return {Authority::kGuess, evidence};
  }

  // That the columns can give.
  int64_t MostNumbers(const Places& places) {
    int64_t count = 0;
    for (const size_t place : places) {
      count += Facts(place).holds_words() ? std::ssize(tables_.Spellings(place)) : 1;
    }
    return count;
  }

  // `taken` numbers go to the features.
  std::pair<Places, const char*> TargetsAmong(const Places& open, int64_t taken) const {
    if (task_.features.empty()) return {open, "the only columns"};
    const int64_t width = task_.attaches ? task_.prediction_width : task_.labels->width();
    const int64_t spare = std::ssize(open) - taken - std::ranges::count_if(open, [&](size_t place) {
                            return IsNamedLikeAnId(place);
                          });
    const Places words = OfWords(open);
    if (width > 1 && spare == width && words.empty() && !NamedLikeLabels(open)) {
      return {{open.end() - width, open.end()}, "the last columns"};
    }
    if (const auto place = NamedLikeLabels(open)) return {{*place}, "its name"};
    const bool wants_classes = task_.has_classes.value_or(task_.prediction_width > 1);
    if (wants_classes && words.size() == 1 &&
        (words[0] == open[0] || !Facts(open.back()).is_whole)) {
      return {words, "the only column of words"};
    }
    const auto named = std::ranges::find(open, NameKey(task_.labels->name),
                                         [&](size_t place) { return Key(place); });
    if (named != open.end() && !Facts(open.back()).holds_words()) return {{*named}, "its name"};
    return {{open.back()}, "the last column"};
  }

  bool HoldsClasses(const Slot& labels, size_t place) {
    if (Facts(place).holds_words() || labels.width() > 1) return true;
    if (task_.has_classes) return *task_.has_classes;
    if (!task_.known_classes.empty()) return true;
    if (!task_.attaches) return false;
    if (task_.prediction_width > 1) return true;
    // One output: are they two classes, but for a slip?
    const Moments& moments = Facts(place).moments;
    const bool may_be_0_and_1 = moments.mean() >= 0 && moments.mean() <= 1.5;
    if (!Facts(place).is_whole || !(may_be_0_and_1 || task_.ends_in_probabilities)) return false;
    const WordCounts& spellings = tables_.Spellings(place);
    if (task_.ends_in_probabilities && spellings.size() <= 3) return true;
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
                " numbers, but the labels are ", QuotedList(NamesAt(targets_)),
                ". Name their columns with --target.");
  }

  bool Scales(const Slot& slot) const {
    return trains_ && (options_.scaling.empty() ? !slot.scales_itself : options_.scaling != "none");
  }

  Basis ScalingBasis(const Slot& slot) const {
    if (!options_.scaling.empty()) return {Authority::kUser};
    if (!slot.takes_floats()) return {Authority::kFile, "it takes whole numbers"};
    return slot.scales_itself ? slot.scales_itself->basis
                              : Basis{Authority::kGuess, "usual for a table"};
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
        for (const size_t place : OfWords(places)) {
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
      return slot.takes_floats() && task_.features.size() == 1 && IsRowNumber(place);
    });
    const Places telling = Without(all, [&](size_t place) {
      return IsNamedLikeAnId(place) || HoldsRemarks(place) ||
             (Facts(place).holds_words() && tables_.rows() > 2 &&
              std::ssize(tables_.Spellings(place)) >= tables_.rows());
    });
    const Places bare = Without(telling, [&](size_t place) {
      return (place == 0 && CountsRows(place)) || (!task_.labels && NamedLikeLabels({place}));
    });
    for (const Places& places : {telling, all, bare}) {
      if (auto input = Filling(slot, places)) return *std::move(input);
    }
    const Places words = OfWords(telling);
    const Places left_out =
        Without(offered, [&](size_t place) { return std::ranges::binary_search(telling, place); });
    RefuseTable(
        "input ", Quoted(slot.name), " takes ", ToString(slot.shape.value_or(Shape())),
        " for each sample, but ", telling.size(),
        telling.size() == 1 ? " column is" : " columns are", " left for it",
        telling.empty() ? "" : ": ", QuotedList(NamesAt(telling)),
        words.empty()
            ? ""
            : absl::StrCat(". With a 0 or 1 for each word of ", QuotedList(NamesAt(words)),
                           " they are ", WidthOf(FeaturesAt(slot, telling, 1, Merging::kLikely)),
                           " numbers"),
        left_out.empty() ? ""
                         : absl::StrCat(". Taken for ids or remarks, unless renamed: ",
                                        QuotedList(NamesAt(left_out))),
        ". Leave columns out with --ignore, or name the labels' with --target.");
  }

  TrainingTables tables_;
  const Task& task_;
  const DataOptions& options_;
  const bool trains_;
  Warnings* const warnings_;
  Places targets_;
  Places ignored_;
  Places open_;  // Those that are not empty, taken or left out.
};

}  // namespace

void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  bool trains, Preparation& preparation, Warnings* warnings) {
  Learner(tables, task, options, trains, warnings).Learn(preparation);
}

}  // namespace flatgrad::runtime
