// Finds the columns that hold the labels.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "io/data/columns/training_tables.h"
#include "io/data/tables/cell.h"
#include "io/data/task/classes.h"

namespace flatgrad::runtime {
namespace {

std::pair<Places, Basis> Guess(const Places& places, const char* evidence) {
  return {places, {Authority::kGuess, evidence}};
}

// An empty column of labels is a table for running, and must not leave another in its place.
void RequireLabelsAreFilledIn(const TrainingTables& tables, const Places& open, const Places& empty,
                              Warnings& warnings) {
  if (empty.empty() || tables.NamedLikeLabels(open)) return;
  if (const auto place = tables.NamedLikeLabels(empty)) {
    Refuse(tables.Where(*place),
           " is empty. Fill in the labels, or name their column with --target.");
  }
  if (open.empty() || empty.back() < open.back()) return;
  warnings.push_back(
      absl::StrCat(tables.Where(empty.back()), " is empty, so the labels are taken from another."));
}

bool NamesRows(TrainingTables& tables, size_t place) {
  return tables.IsNamedLikeAnId(place) ||
         (tables.Facts(place).holds_words() && tables.HardlyRepeats(place));
}

// That the columns can give to an input.
int64_t MostNumbers(TrainingTables& tables, absl::Span<const size_t> places) {
  int64_t count = 0;
  for (const size_t place : places) {
    const ColumnFacts& facts = tables.Facts(place);
    count += facts.holds_words() && !facts.holds_dates() ? std::ssize(tables.Spellings(place)) : 1;
  }
  return count;
}

// Whether the first column holds just as many classes as the model has, and the last only numbers
// that measure something, as in the usual files of wines and of digits.
bool AreClassesFirst(TrainingTables& tables, size_t first, size_t last, int64_t classes) {
  if (!tables.Facts(first).is_whole || tables.Facts(last).holds_words()) return false;
  constexpr int64_t kFew = 10;
  const int64_t kinds = std::ssize(tables.Spellings(last));
  // Many a feature has two values, so those need more proof.
  const bool measures =
      classes > 2 ? kinds == 1 || kinds > kFew : kinds > kFew && 2 * kinds > tables.rows();
  return measures && kinds != classes && std::ssize(tables.Spellings(first)) == classes;
}

// The features need `taken` numbers from `open`.
std::pair<Places, Basis> Likeliest(TrainingTables& tables, const Task& task, const Slot& labels,
                                   const Places& open, int64_t taken) {
  if (task.features.empty()) return Guess(open, "the only columns");
  if (const auto place = tables.NamedLikeLabels(open)) return Guess({*place}, "its name");
  const int64_t width = task.attaches ? task.prediction_width : labels.width();
  const auto is_id = [&](size_t place) { return tables.IsNamedLikeAnId(place); };
  const int64_t spare = std::ssize(open) - taken - std::ranges::count_if(open, is_id);
  const Places words = tables.OfWords(open);
  if (width > 1 && spare == width && words.empty()) {
    return Guess({open.end() - width, open.end()}, "the last columns");
  }
  const ColumnFacts& last = tables.Facts(open.back());
  const bool wants_classes = task.has_classes.value_or(task.prediction_width > 1);
  if (wants_classes && words.size() == 1 && (words[0] == open[0] || !last.is_whole)) {
    return Guess(words, "the only column of words");
  }
  const auto named = std::ranges::find(open, NameKey(labels.name),
                                       [&](size_t place) { return NameKey(tables.Name(place)); });
  if (named != open.end() && !last.holds_words()) return Guess({*named}, "its name");
  const auto first = std::ranges::find_if_not(open, is_id);
  if (wants_classes && first != open.end() &&
      AreClassesFirst(tables, *first, open.back(), RoomForClasses(task))) {
    return Guess({*first}, "it has a class for each output");
  }
  return Guess({open.back()}, "the last column");
}

}  // namespace

std::pair<Places, Basis> FindTargets(TrainingTables& tables, const Task& task,
                                     const Preparation& stored, const Places& open,
                                     const Places& empty, Warnings& warnings) {
  const Slot labels = task.labels.value_or(Slot());
  if (stored.labels == labels.name && !stored.targets().empty() && !stored.picture &&
      !task.features.empty()) {
    Places places;
    for (const Feature& known : stored.targets())
      places.push_back(tables.first().Find(known.column));
    return {places, stored.columns.at(stored.labels).basis};
  }
  RequireLabelsAreFilledIn(tables, open, empty, warnings);
  absl::flat_hash_set<std::string> features;
  for (const Slot& slot : task.features) {
    const auto input = stored.columns.find(slot.name);
    if (input == stored.columns.end()) continue;
    for (const Feature& feature : input->second.features) features.insert(NameKey(feature.column));
  }
  const Places usable = Without(open, [&](size_t place) {
    return tables.IsRowNumber(place) || features.contains(NameKey(tables.Name(place)));
  });
  Require(!usable.empty(), tables.first().path(), ": no column is left for the labels.");
  const int64_t taken = task.features.empty() || !features.empty() ? 0 : task.features[0].width();
  const Places telling = Without(usable, [&](size_t place) {
    return (tables.Facts(place).holds_dates() || tables.HoldsRemarks(place) ||
            (task.builds && NamesRows(tables, place))) &&
           !tables.NamedLikeLabels({place});
  });
  // Labels of one class, or with gaps, look like remarks, and are then refused for what they are.
  const bool suffices =
      !telling.empty() && MostNumbers(tables, {telling.data(), telling.size() - 1}) >= taken;
  return Likeliest(tables, task, labels, suffices ? telling : usable, taken);
}

}  // namespace flatgrad::runtime
