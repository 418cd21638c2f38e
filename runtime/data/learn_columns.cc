#include "flatgrad/runtime/data/learn_columns.h"

#include <cmath>
#include <limits>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "flatgrad/graph/formats/tables/cell.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::runtime {
namespace {

using Places = std::vector<size_t>;  // Of columns in the first table.

// A column with so many words, or more, gets a 0 or 1 for each. They are tried in this order: only
// yes-or-no columns are one number; none is; all are.
constexpr size_t kOneHotFrom[] = {3, 1, std::numeric_limits<size_t>::max()};

class Learner {
 public:
  Learner(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options)
      : tables_(tables), names_(tables[0].names()), task_(task), options_(options) {
    Require(options.scaling.empty() || options.scaling == "standard" || options.scaling == "none",
            "a table's scaling is standard or none, not ", Quoted(options.scaling), ".");
    for (size_t place = 0; place < names_.size(); ++place) {
      if (!Facts(place).is_empty()) open_.push_back(place);
    }
    for (const std::string& name : options.ignored) std::erase(open_, Chosen(name));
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
    std::vector<absl::flat_hash_set<std::string>> seen(places.size());
    for (const NamedTable& named : tables_) {
      Places here;
      for (const size_t place : places) here.push_back(named.Find(names_[place]));
      About(named.path(), [&] {
        named.table().ForEachRow([&](int64_t row, Cells cells) {
          for (size_t index = 0; index < here.size(); ++index) {
            const absl::string_view cell = cells[here[index]];
            if (!cell.empty()) seen[index].insert(named.table().Word(row, here[index], cell));
          }
        });
      });
    }
    for (size_t index = 0; index < places.size(); ++index) {
      SortNaturally(words_[places[index]] = {seen[index].begin(), seen[index].end()});
    }
  }

  Feature NumberFeature(size_t place, bool scales) const {
    Feature feature{names_[place]};
    if (!scales || options_.scaling == "none") return feature;
    double count = 0;
    double variance = 0;
    for (const NamedTable& named : tables_) {  // Pools each table's with those before it.
      const Table::Column& more = named.table().columns()[named.Find(feature.column)];
      if (more.numbers == 0) continue;
      count += static_cast<double>(more.numbers);
      const double share = static_cast<double>(more.numbers) / count;
      const double gap = more.mean - feature.mean;
      variance += share * (more.deviation * more.deviation - variance + (1 - share) * gap * gap);
      feature.mean += share * gap;
    }
    if (!std::isfinite(variance))
      RefuseTable("column ", Quoted(feature.column), " holds numbers too large to scale.");
    if (variance > 0) feature.deviation = std::sqrt(variance);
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
    if (open_.empty()) RefuseTable("no column is left for the labels.");
    if (task_.features.empty()) return open_;
    if (preparation.labels == labels.name) {
      for (const Feature& known : preparation.targets())
        targets.push_back(tables_[0].Find(known.column));
      if (!targets.empty()) return targets;
    }
    const int64_t width = task_.attaches ? task_.prediction_width : labels.width();
    const int64_t spare =
        std::ssize(open_) - task_.features[0].width() -
        std::ranges::count_if(open_, [&](size_t place) { return IsNamedLikeAnId(place); });
    Places words = open_;
    std::erase_if(words, [&](size_t place) { return !Facts(place).holds_words(); });
    if (width > 1 && spare == width && words.empty()) return {open_.end() - width, open_.end()};
    for (const std::string name : {"label", "labels", "target", "class"}) {
      for (const size_t place : open_) {
        if (Folded(names_[place]) == name) return {place};
      }
    }
    const bool wants_classes = task_.has_classes.value_or(task_.prediction_width > 1);
    if (wants_classes && words.size() == 1 && words[0] == open_[0]) return words;
    const auto named = std::ranges::find(open_, Folded(labels.name),
                                         [&](size_t place) { return Folded(names_[place]); });
    return {named != open_.end() && !Facts(open_.back()).holds_words() ? *named : open_.back()};
  }

  bool HoldsClasses(const Slot& labels, size_t place) {
    if (Facts(place).holds_words() || labels.width() > 1) return true;
    if (task_.has_classes) return *task_.has_classes;
    if (!task_.attaches) return false;
    if (task_.prediction_width > 1) return true;
    if (!Facts(place).is_whole || Facts(place).mean < 0 || Facts(place).mean > 1) return false;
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
    Places words = all;
    std::erase_if(words, [&](size_t place) { return !Facts(place).holds_words(); });
    GatherWords(words);
    Places telling = all;
    std::erase_if(telling, [&](size_t place) {
      return IsNamedLikeAnId(place) ||
             (Facts(place).holds_words() && std::ssize(words_[place]) >= tables_[0].table().rows());
    });
    for (const Places& places : {telling, all}) {
      for (const size_t one_hot_from : kOneHotFrom) {
        if (auto input = Fitted(slot, FeaturesAt(slot, places, one_hot_from))) return *input;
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
  Places open_;  // Those that are not taken or left out.
  std::map<size_t, std::vector<std::string>> words_;
};

}  // namespace

void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  Preparation& preparation) {
  Learner(tables, task, options).Learn(preparation);
}

}  // namespace flatgrad::runtime
