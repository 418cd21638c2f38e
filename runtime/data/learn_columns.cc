#include "flatgrad/runtime/data/learn_columns.h"

#include <cmath>
#include <limits>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/runtime/wording.h"

namespace flatgrad::runtime {
namespace {

using Places = std::vector<size_t>;  // Of columns in the first table.

// A column with so many words, or more, gets a 0 or 1 for each. They are tried in this order: only
// yes-or-no columns are one number; none is; all are.
constexpr size_t kOneHotFrom[] = {3, 1, std::numeric_limits<size_t>::max()};

using Counts = absl::flat_hash_map<std::string, int64_t>;  // Of each word in a column.

// Each word once, in its commonest spelling. The others are added to `merged`.
std::vector<std::string> DistinctWords(const Counts& counts, std::vector<std::string>& merged) {
  std::vector<std::string> words;
  for (const auto& [word, count] : counts) words.push_back(word);
  SortNaturally(words);
  std::multimap<int64_t, std::string, std::greater<>> by_count;  // Ties keep their order.
  for (const std::string& word : words) by_count.emplace(counts.at(word), word);
  std::ranges::transform(by_count, words.begin(), [](const auto& entry) { return entry.second; });
  Counts keys;
  std::erase_if(words, [&](const std::string& word) {
    const bool is_new = keys[SpellingKey(word)]++ == 0;
    if (!is_new) merged.push_back(word);
    return !is_new;
  });
  SortNaturally(words);
  return words;
}

// Whether each is a number and then the same unit, as in "1.5 kg".
bool AreMeasurements(absl::Span<const std::string> words) {
  const auto unit_of = [](absl::string_view word) {
    const size_t end = std::min(word.find_first_not_of("0123456789+-.,' "), word.size());
    return ParseNumber(Trimmed(word.substr(0, end))) ? word.substr(end) : "";
  };
  return std::ranges::all_of(words, [&](const std::string& word) {
    return !unit_of(word).empty() && unit_of(word) == unit_of(words[0]);
  });
}

// Of each column's numbers, in the rows that are not held out. The table's rows are the samples
// from `first_sample` on.
std::vector<Moments> TrainingMoments(const Table& table, const std::vector<bool>& held_out,
                                     int64_t first_sample) {
  const std::vector<Table::Column>& columns = table.columns();
  std::vector<Moments> moments;
  if (std::ranges::count(held_out, true) == 0) {  // The table's own survey serves.
    for (const Table::Column& column : columns) moments.push_back(column.moments);
    return moments;
  }
  moments.resize(columns.size());
  int64_t sample = first_sample;
  table.ForEachRow([&](int64_t, Cells cells) {
    if (sample == std::ssize(held_out)) Refuse("it changed while it was read.");
    if (held_out[sample++]) return;
    for (size_t place = 0; place < columns.size(); ++place) {
      const CellNumber number = ParseNumber(cells[place]);
      if (number) moments[place].Add(number.Preferring(columns[place].decimal == ','));
    }
  });
  return moments;
}

class Learner {
 public:
  Learner(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
          Warnings* warnings)
      : tables_(tables),
        names_(tables[0].names()),
        task_(task),
        options_(options),
        warnings_(warnings) {
    Require(options.scaling.empty() || options.scaling == "standard" || options.scaling == "none",
            "a table's scaling is standard or none, not ", Quoted(options.scaling), ".");
    for (size_t place = 0; place < names_.size(); ++place) {
      if (!Facts(place).is_empty()) open_.push_back(place);
    }
    for (const std::string& name : options.ignored) std::erase(open_, Chosen(name));
    for (const NamedTable& named : tables) rows_ += named.table().rows();
    GatherWords(OfWords(open_));
    if (options.scaling != "none") GatherMoments();
  }

  void Learn(Preparation& preparation) {
    if (task_.labels) {
      const Places targets = Targets(*task_.labels, preparation);
      for (const size_t place : targets) std::erase(open_, place);
      preparation.columns[task_.labels->name] = Labels(*task_.labels, targets);
    }
    for (const Slot& slot : task_.features) {
      if (!preparation.columns.contains(slot.name)) preparation.columns[slot.name] = Features(slot);
    }
    if (preparation.header.empty()) preparation.header = names_;
  }

 private:
  template <typename... Pieces>
  [[noreturn]] void RefuseTable(const Pieces&... pieces) const {
    Refuse(tables_[0].path(), ": ", pieces...);
  }

  const Table::Column& Facts(size_t place) const { return tables_[0].table().columns()[place]; }

  Places OfWords(Places places) const {
    std::erase_if(places, [&](size_t place) { return !Facts(place).holds_words(); });
    return places;
  }

  // A column of text that is mostly empty, or says the same in every row.
  bool HoldsRemarks(size_t place) const {
    return Facts(place).holds_words() && rows_ > 1 &&
           (words_.at(place).size() == 1 || 2 * Facts(place).words < tables_[0].table().rows());
  }

  // Dates, names and numbers with units would otherwise pass for a great many categories.
  void RequireCategories(size_t place) const {
    constexpr int64_t kFew = 10;
    const std::vector<std::string>& words = words_.at(place);
    const int64_t count = std::ssize(words);
    if ((count > kFew || 4 * count > rows_) && AreMeasurements(words)) {
      RefuseTable("column ", Quoted(names_[place]), " holds numbers with a unit, such as ",
                  Quoted(words[0]), ". Move the unit to the header.");
    }
    if (count <= kFew || 2 * count <= rows_) return;
    RefuseTable("column ", Quoted(names_[place]), " is taken for categories, but its ", rows_,
                " rows hold ", count, " different ones: ", QuotedList(words, 3),
                ". Leave it out with --ignore, or name the labels' column with --target.");
  }

  // A column that the user names, or numbers.
  size_t Chosen(const std::string& name) const {
    size_t number = 0;
    const bool is_number = std::ranges::count(names_, name) == 0 && absl::SimpleAtoi(name, &number);
    return is_number && number >= 1 && number <= names_.size() ? number - 1 : tables_[0].Find(name);
  }

  std::vector<std::string> NamesAt(const Places& places) const {
    std::vector<std::string> names;
    for (const size_t place : places) names.push_back(names_[place]);
    return names;
  }

  // Reads the tables once for all the `places` whose words are not known yet.
  void GatherWords(Places places) {
    std::erase_if(places, [&](size_t place) { return words_.contains(place); });
    if (places.empty()) return;
    std::vector<Counts> seen(places.size());
    for (const NamedTable& named : tables_) {
      Places here;
      for (const size_t place : places) here.push_back(named.Find(names_[place]));
      About(named.path(), [&] {
        named.table().ForEachRow([&](int64_t row, Cells cells) {
          for (size_t index = 0; index < here.size(); ++index) {
            const absl::string_view cell = cells[here[index]];
            if (!cell.empty()) ++seen[index][named.table().Word(row, here[index], cell)];
          }
        });
      });
    }
    for (size_t index = 0; index < places.size(); ++index) {
      std::vector<std::string> merged;
      words_[places[index]] = DistinctWords(seen[index], merged);
      if (merged.empty() || warnings_ == nullptr) continue;
      warnings_->push_back(
          absl::StrCat(tables_[0].path(), ": column ", Quoted(names_[places[index]]), ": took ",
                       QuotedList(merged, 4), " for other spellings of its words."));
    }
  }

  void GatherMoments() {
    const std::vector<bool> held_out = options_.split.HeldOut(rows_);
    int64_t first_sample = 0;
    for (const NamedTable& named : tables_) {
      moments_.push_back(About(
          named.path(), [&] { return TrainingMoments(named.table(), held_out, first_sample); }));
      first_sample += named.table().rows();
    }
  }

  Feature NumberFeature(size_t place, bool scales) const {
    Feature feature{names_[place]};
    if (!scales || options_.scaling == "none") return feature;
    Moments all;
    for (size_t index = 0; index < tables_.size(); ++index) {
      all.Add(moments_[index][tables_[index].Find(feature.column)]);
    }
    if (!std::isfinite(all.variance())) {
      RefuseTable("column ", Quoted(feature.column), " holds numbers too large to scale.");
    }
    feature.mean = all.mean();
    if (all.variance() > 0) feature.deviation = std::sqrt(all.variance());
    return feature;
  }

  bool IsNamedLikeAnId(size_t place) const {
    const std::string name = Folded(Facts(place).name);
    return (name.empty() && tables_[0].table().has_header()) || name == "id" || name == "index" ||
           name == "unnamed: 0" || absl::EndsWith(name, "_id") || absl::EndsWith(name, " id");
  }

  Places Targets(const Slot& labels, const Preparation& preparation) const {
    Places targets;
    for (const std::string& name : options_.targets) targets.push_back(Chosen(name));
    if (!targets.empty()) return targets;
    Places open = open_;
    std::erase_if(open, [&](size_t place) { return HoldsRemarks(place); });
    if (std::ssize(open) <= (task_.features.empty() ? 0 : task_.features[0].width())) open = open_;
    if (open.empty()) RefuseTable("no column is left for the labels.");
    if (task_.features.empty()) return open;
    if (preparation.labels == labels.name) {
      for (const Feature& known : preparation.targets())
        targets.push_back(tables_[0].Find(known.column));
      if (!targets.empty()) return targets;
    }
    const int64_t width = task_.attaches ? task_.prediction_width : labels.width();
    const int64_t spare =
        std::ssize(open) - task_.features[0].width() -
        std::ranges::count_if(open, [&](size_t place) { return IsNamedLikeAnId(place); });
    const Places words = OfWords(open);
    if (width > 1 && spare == width && words.empty()) return {open.end() - width, open.end()};
    for (const std::string name : {"label", "labels", "target", "class"}) {
      for (const size_t place : open) {
        if (Folded(names_[place]) == name) return {place};
      }
    }
    const bool wants_classes = task_.has_classes.value_or(task_.prediction_width > 1);
    if (wants_classes && words.size() == 1 && words[0] == open[0]) return {open[0]};
    const auto named = std::ranges::find(open, Folded(labels.name),
                                         [&](size_t place) { return Folded(names_[place]); });
    return {named != open.end() && !Facts(open.back()).holds_words() ? *named : open.back()};
  }

  bool HoldsClasses(const Slot& labels, size_t place) {
    if (Facts(place).holds_words() || labels.width() > 1) return true;
    if (task_.has_classes) return *task_.has_classes;
    if (!task_.attaches) return false;
    if (task_.prediction_width > 1) return true;
    const double mean = Facts(place).moments.mean();
    if (!Facts(place).is_whole || mean < 0 || mean > 1) return false;
    GatherWords({place});
    return words_[place] == std::vector<std::string>{"0", "1"};
  }

  // Of a column of numbers, names the first cell that is no whole one.
  void RequireWholeNumbers(size_t place) const {
    if (Facts(place).holds_words() || (Facts(place).is_whole && Facts(place).words == 0)) return;
    const Table& table = tables_[0].table();
    About(tables_[0].path(), [&] {
      table.ForEachRow([&](int64_t row, Cells cells) {
        const double number =
            ParseNumber(cells[place]) ? table.Number(row, place, cells[place]) : 0;
        if (number == std::trunc(number)) return;
        Refuse(table.Place(row, place), " holds ", Quoted(cells[place]), ", which is no class. ",
               "If the labels are in another column, name it with --target.");
      });
    });
  }

  ColumnInput Labels(const Slot& labels, const Places& targets) {
    if (targets.size() == 1 && HoldsClasses(labels, targets[0])) {
      const size_t place = targets[0];
      if (task_.has_classes == false) {
        RefuseTable("column ", Quoted(names_[place]),
                    " holds words, but a squared error needs numbers.");
      }
      RequireWholeNumbers(place);
      GatherWords(targets);
      RequireCategories(place);
      std::vector<std::string> classes = words_[place];
      // Where the classes are numbers, "n/a" is a bad cell, which encoding then names.
      if (!Facts(place).holds_words()) std::erase_if(classes, IsMissing);
      return About(absl::StrCat(tables_[0].path(), ": column ", Quoted(names_[place])),
                   [&] { return ClassInput(task_, names_[place], classes); });
    }
    const bool scales = task_.is_linear_regression && task_.has_classes != true;
    std::vector<Feature> features;
    for (const size_t place : targets) features.push_back(NumberFeature(place, scales));
    if (std::optional<ColumnInput> input = Fitted(labels, std::move(features))) return *input;
    RefuseTable("input ", Quoted(labels.name), " takes ", labels.width(),
                " numbers, but the labels are ", QuotedList(NamesAt(targets)),
                ". Name their columns with --target.");
  }

  static int64_t WidthOf(absl::Span<const Feature> features) {
    int64_t width = 0;
    for (const Feature& feature : features) width += feature.width();
    return width;
  }

  static std::optional<ColumnInput> Fitted(const Slot& slot, std::vector<Feature> features) {
    const int64_t width = WidthOf(features);
    Shape shape = slot.shape.value_or(Shape{kAnySize});
    if (const auto open = std::ranges::find(shape, kAnySize); open != shape.end()) {
      std::ranges::replace(shape, kAnySize, 1);
      *open = width / std::max<int64_t>(ElementCount(shape), 1);
    }
    if (width == 0 || ElementCount(shape) != width) return std::nullopt;
    return ColumnInput{{slot.dtype.value_or(kFloat32), shape}, std::move(features)};
  }

  std::vector<Feature> FeaturesAt(const Slot& slot, const Places& places,
                                  size_t one_hot_from) const {
    std::vector<Feature> features;
    for (const size_t place : places) {
      const bool holds_words = Facts(place).holds_words();
      Feature& feature =
          features.emplace_back(NumberFeature(place, !holds_words && slot.takes_floats()));
      if (!holds_words) continue;
      feature.words = words_.at(place);
      feature.one_hot = slot.takes_floats() && feature.words.size() >= one_hot_from;
    }
    return features;
  }

  // With several inputs, each takes the columns that are named after it: x, or x1, x2, ...
  Places PlacesFor(const Slot& slot) const {
    Places places = open_;
    if (task_.features.size() == 1) return places;
    const std::string key = Folded(slot.name);
    if (const auto same =
            std::ranges::find(places, key, [&](size_t place) { return Folded(names_[place]); });
        same != places.end()) {
      return {*same};
    }
    std::erase_if(places, [&](size_t place) {
      const std::string name = Folded(names_[place]);
      return !absl::StartsWith(name, key) || absl::ascii_isalpha(name[key.size()]);
    });
    if (!places.empty()) return places;
    RefuseTable("the model has several inputs, and no column's name starts with ",
                Quoted(slot.name),
                ". Rename the columns, or give each input a file of its own as NAME=FILE.");
  }

  ColumnInput Features(const Slot& slot) {
    const Places all = PlacesFor(slot);
    const Places words = OfWords(all);
    Places telling = all;
    std::erase_if(telling, [&](size_t place) {
      return IsNamedLikeAnId(place) || HoldsRemarks(place) ||
             (Facts(place).holds_words() && std::ssize(words_[place]) >= rows_);
    });
    for (const Places& places : {telling, all}) {
      for (const size_t one_hot_from : kOneHotFrom) {
        const auto input = Fitted(slot, FeaturesAt(slot, places, one_hot_from));
        if (!input) continue;
        for (const size_t place : OfWords(places)) RequireCategories(place);
        return *input;
      }
    }
    RefuseTable("input ", Quoted(slot.name), " takes ", ToString(slot.shape.value_or(Shape())),
                " for each sample, but ", all.size(),
                " columns are left for it: ", QuotedList(NamesAt(all)),
                words.empty()
                    ? ""
                    : absl::StrCat(". With a 0 or 1 for each word of ", QuotedList(NamesAt(words)),
                                   " they are ", WidthOf(FeaturesAt(slot, all, 1)), " numbers"),
                ". Leave columns out with --ignore, or name the labels' with --target.");
  }

  const absl::Span<const NamedTable> tables_;
  const std::vector<std::string>& names_;
  const Task& task_;
  const DataOptions& options_;
  Warnings* const warnings_;
  int64_t rows_ = 0;
  Places open_;  // Those that are not taken or left out.
  std::map<size_t, std::vector<std::string>> words_;
  std::vector<std::vector<Moments>> moments_;  // By table and column, unless nothing is scaled.
};

}  // namespace

void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  Preparation& preparation, Warnings* warnings) {
  Learner(tables, task, options, warnings).Learn(preparation);
}

}  // namespace flatgrad::runtime
