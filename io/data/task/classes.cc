#include "io/data/task/classes.h"

#include <algorithm>

#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/tables/cell.h"
#include "runtime/transform/values/walk.h"

namespace flatgrad::runtime {
namespace {

using Words = std::vector<std::string>;

// The name of an output that no class uses.
std::string Unused(size_t place) { return absl::StrCat("#", place); }

Words ClassNumbers(int64_t count) {
  Words numbers;
  for (int64_t number = 0; number < count; ++number) numbers.push_back(absl::StrCat(number));
  return numbers;
}

bool AreClassNumbers(absl::Span<const std::string> words) {
  return std::ranges::equal(words, ClassNumbers(std::ssize(words)));
}

std::string Whereabouts(const WordCount& each) {
  if (each.row == 0) return Counted(each.count, "picture");
  return absl::StrCat(each.count == 1 ? "only in" : absl::StrCat(each.count, " times, first in"),
                      " row ", each.row, " of ", each.path);
}

class Placer {
 public:
  Placer(const Task& task, const WordCounts& found, Warnings& warnings)
      : task_(task),
        found_(found),
        warnings_(warnings),
        room_(RoomForClasses(task)),
        count_(std::ssize(found)) {
    for (const WordCount& each : found) commonest_ = std::max(commonest_, each.count);
  }

  Words Place() const {
    const auto known = std::ranges::find_if(task_.known_classes, [&](const Words& classes) {
      return std::ssize(classes) == room_ && std::ssize(NotAmong(classes)) < count_;
    });
    const std::optional<Words> kept =
        known != task_.known_classes.end() ? AmongKnown(*known) : AmongNumbers();
    return kept ? *kept : Anew();
  }

 private:
  WordCounts NotAmong(absl::Span<const std::string> classes) const {
    const WordFinder finder(classes);
    WordCounts others = found_;
    std::erase_if(others,
                  [&](const WordCount& each) { return finder.Find(each.word).has_value(); });
    return others;
  }

  bool IsStray(const WordCount& each) const {
    return each.IsRare(commonest_) || IsMissing(each.word);
  }

  // Refuses if all of `others`, which have no place among `classes`, look like slips.
  void RequireNoStrays(const WordCounts& others, absl::Span<const std::string> classes) const {
    if (!std::ranges::all_of(others, [&](const WordCount& each) { return IsStray(each); })) return;
    Refuse("the model tells ", room_, " classes apart, ", QuotedList(classes),
           ", but the data also has ", Quoted(others[0].word), " (", Whereabouts(others[0]), ")",
           others.size() > 1 ? absl::StrCat(" and ", others.size() - 1, " more") : "", ".",
           DidYouMean(others[0].word, classes),
           " Mend it or, if it is a class, give the model a new last layer with --new-head ",
           count_, ".");
  }

  // Nothing if the data is for a new last layer.
  std::optional<Words> AmongKnown(Words classes) const {
    const WordCounts others = NotAmong(classes);
    if (others.empty()) return classes;
    RequireNoStrays(others, classes);
    auto next = others.begin();
    for (size_t place = 0; place < classes.size() && next != others.end(); ++place) {
      if (classes[place] == Unused(place)) classes[place] = next++->word;
    }
    if (next == others.end()) return classes;
    Require(task_.attaches && count_ != room_, "the model's classes are ", QuotedList(classes),
            ", but the data also has ", QuotedList(WordsOf({next, others.end()})),
            ". Mend any that are misspelt, or give the model a new last layer with --new-head ",
            count_, ".");
    return std::nullopt;
  }

  std::optional<Words> AmongNumbers() const {
    // A model with far more classes than the data was trained for others, and gets a new head.
    if (room_ == 0 || (task_.attaches && !task_.keeps_head && 2 * count_ <= room_))
      return std::nullopt;
    Words numbers = ClassNumbers(room_);
    const WordCounts others = NotAmong(numbers);
    if (!others.empty()) {
      // As many classes as outputs may be numbered in a way of their own, as from 1.
      if (count_ != room_ && std::ssize(others) < count_) RequireNoStrays(others, numbers);
      return std::nullopt;
    }
    const WordFinder finder(numbers);
    std::vector<bool> is_taken(room_);
    for (const WordCount& each : found_) {
      const int64_t place = finder.Find(each.word).value_or(0);
      if (is_taken[place]) return std::nullopt;  // "01" and "1" are two classes here.
      is_taken[place] = true;
      numbers[place] = each.word;
    }
    return numbers;
  }

  // Only then does the order of their names tell which output each class has.
  void RequireAnOutputForEach(const Words& classes) const {
    const bool has_names = !task_.known_classes.empty() && !AreClassNumbers(task_.known_classes[0]);
    if (!has_names && (room_ == 0 || count_ == room_)) return;
    Refuse("the model tells ", room_, " classes apart",
           has_names ? ", " + QuotedList(task_.known_classes[0]) : " and has no names for them",
           ", but the data has ", QuotedList(classes),
           ". Write the labels as the model's own classes, or as their numbers from 0.");
  }

  Words Anew() const {
    Words classes = WordsOf(found_);
    if (task_.keeps_head) RequireAnOutputForEach(classes);
    Require(count_ > 1, "there is only one class, ", QuotedList(classes), ".");
    if (room_ > 0 && count_ > room_) {
      WordCounts ranked = found_;
      std::ranges::stable_sort(ranked, std::greater(), [](const WordCount& each) {
        return IsMissing(each.word) ? 0 : each.count;
      });
      RequireNoStrays({ranked.begin() + room_, ranked.end()},
                      WordsOf({ranked.begin(), ranked.begin() + room_}));
      Require(task_.attaches, "the model tells ", room_, " classes apart, but the data has ",
              count_, ": ", QuotedList(classes),
              ". Mend any that are misspelt, or give the model more with --new-head.");
    }
    while (!task_.attaches && std::ssize(classes) < room_)
      classes.push_back(Unused(classes.size()));
    WarnOfNew(classes);
    return classes;
  }

  void WarnOfNew(const Words& classes) const {
    constexpr int64_t kMany = 10;
    const auto odd = std::ranges::find_if(found_, [&](const WordCount& each) {
      return (each.count == 1 && commonest_ >= kMany) || (IsMissing(each.word) && each.word != "-");
    });
    if (odd != found_.end()) {
      warnings_.push_back(absl::StrCat("took ", Quoted(odd->word), " (", Whereabouts(*odd),
                                       ") for a class, though it may be a slip."));
    }
    if (task_.known_classes.empty()) return;
    const Words& old = task_.known_classes[0];
    if (old.size() != classes.size() || AreClassNumbers(old)) return;
    warnings_.push_back(absl::StrCat("the model's outputs for ", QuotedList(old, 4),
                                     " are given to ", QuotedList(classes, 4), "."));
  }

  const Task& task_;
  const WordCounts& found_;
  Warnings& warnings_;
  const int64_t room_;
  const int64_t count_;
  int64_t commonest_ = 0;
};

// The names of the outputs that are `prediction` or follow from it, and have classes.
Words OutputsWithClasses(const Graph& graph, ValueId prediction) {
  if (prediction == kNoValue) return {};
  const std::vector<bool> follows = Descendants(graph, {prediction});
  Words names;
  for (const auto& [name, meaning] : graph.signature().ports.outputs) {
    const ValueId value = graph.Find(name);
    if (meaning.classes && value != kNoValue && follows[value]) names.push_back(name);
  }
  return names;
}

}  // namespace

int64_t RoomForClasses(const Task& task) {
  const int64_t one_hot = task.labels ? task.labels->width() : 0;
  const int64_t scores = std::max(task.prediction_width, one_hot > 1 ? one_hot : 0);
  return scores == 1 ? 2 : scores;
}

WordCounts ClassesAmong(const WordCounts& spellings, const Task& task) {
  for (const Merging merging : {Merging::kNone, Merging::kLikely, Merging::kAll}) {
    WordCounts classes = Merged(spellings, merging);
    if (std::ssize(classes) == RoomForClasses(task)) return classes;
  }
  return Merged(spellings, Merging::kLikely);
}

ColumnInput ClassInput(const Task& task, std::string column, const WordCounts& found,
                       Warnings& warnings) {
  const Slot labels = task.labels.value_or(Slot());
  Feature feature{.column = std::move(column),
                  .words = Placer(task, found, warnings).Place(),
                  .one_hot = labels.width() > 1};
  Shape shape = labels.shape.value_or(Shape());
  std::ranges::replace(shape, kAnySize, 1);
  Require(ElementCount(shape) == feature.width(), "input ", Quoted(labels.name), " takes ",
          ToString(shape), " for each sample, which one class does not fill.");
  return {{labels.dtype.value_or(kInt64), shape}, {std::move(feature)}};
}

void RecordClasses(Graph& graph, ValueId prediction, absl::Span<const std::string> classes) {
  if (prediction == kNoValue || classes.empty()) return;
  const Words stated = StatedClasses(graph, prediction);
  // Labels that are only the places of the model's classes leave those their names.
  if (std::ranges::equal(stated, classes) ||
      (stated.size() == classes.size() && AreClassNumbers(classes))) {
    return;
  }
  Words names = OutputsWithClasses(graph, prediction);
  if (names.empty()) names = {graph.NameOf(prediction)};
  for (const std::string& name : names) {
    graph.EditSignature().ports.outputs[name].classes = {Words(classes.begin(), classes.end()),
                                                         {Authority::kUser, "the training data"}};
  }
}

std::vector<std::string> StatedClasses(const Graph& graph, ValueId prediction) {
  const Words names = OutputsWithClasses(graph, prediction);
  if (names.empty()) return {};
  const auto& classes = graph.signature().ports.outputs.at(names[0]).classes;
  return classes ? classes->value : Words();
}

}  // namespace flatgrad::runtime
