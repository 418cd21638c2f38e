#include "io/data/columns/training_tables.h"

#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/wording.h"
#include "io/data/tables/cell.h"

namespace flatgrad::runtime {
namespace {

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

// Whether it is a number beside a currency's code, as "CHF 12.50", "7 EUR" and "R$5" are.
bool IsAnAmount(absl::string_view word) {
  const auto is_code = [](absl::string_view part) {
    return std::ranges::all_of(part, absl::ascii_isupper);
  };
  if (const size_t sign = word.find('$'); sign <= 2) return IsNumber(word.substr(sign));
  if (word.size() < 5) return false;
  const absl::string_view after = word.substr(3);
  const absl::string_view before = word.substr(0, word.size() - 3);
  const auto is_spaced_number = [](absl::string_view part) {
    return Trimmed(part) != part && ParseNumber(Trimmed(part));
  };
  return (is_code(word.substr(0, 3)) && is_spaced_number(after)) ||
         (is_code(word.substr(before.size())) && is_spaced_number(before));
}

// Of each column's numbers, in the rows that are not held out. The table's rows are the samples
// from `first_sample` on.
std::vector<Moments> TrainingMoments(const Table& table, const std::vector<bool>& held_out,
                                     int64_t first_sample) {
  const std::vector<ColumnFacts>& columns = table.columns();
  std::vector<Moments> moments;
  if (std::ranges::count(held_out, true) == 0) {  // The table's own survey serves.
    for (const ColumnFacts& column : columns) moments.push_back(column.moments);
    return moments;
  }
  moments.resize(columns.size());
  int64_t sample = first_sample;
  table.ForEachRow([&](int64_t, Cells cells) {
    if (held_out[sample++]) return;
    for (size_t place = 0; place < columns.size(); ++place) {
      const CellNumber number = ParseNumber(cells[place]);
      if (number) moments[place].Add(number.Preferring(columns[place].decimal == ','));
    }
  });
  return moments;
}

// Whether a column's numbers differ only by rounding, which scaling would blow up.
bool IsRounding(const ColumnFacts& facts, double mean, double deviation) {
  if (facts.is_whole) return false;
  // 0.3 may have passed through float32. The times of day on a clock that counts from 1970 differ
  // by as small a part, but by a larger amount.
  const double part = deviation < 0.01 ? std::numeric_limits<float>::epsilon() : 1e-14;
  // 0.1 + 0.2 - 0.3 beside a true 0.
  const bool cancels = facts.zeros > 0 && deviation > 1e-19 && std::abs(mean) + deviation < 1e-14;
  return deviation <= part * std::abs(mean) || cancels;
}

}  // namespace

TrainingTables::TrainingTables(absl::Span<const NamedTable> tables, const ValidationSplit& split)
    : tables_(tables), split_(split) {
  for (const NamedTable& named : tables) rows_ += named.table().rows();
}

std::string TrainingTables::Where(size_t place) const {
  return absl::StrCat(first().path(), ": column ", Quoted(Name(place)));
}

std::vector<std::string> TrainingTables::NamesAt(const Places& places) const {
  std::vector<std::string> names;
  for (const size_t place : places) names.push_back(Name(place));
  return names;
}

Places TrainingTables::OfWords(const Places& places) const {
  return Without(places, [&](size_t place) { return !Facts(place).holds_words(); });
}

bool TrainingTables::HoldsRemarks(size_t place) {
  if (!Facts(place).holds_words() || rows_ < 2) return false;
  const WordCounts& spellings = Spellings(place);
  if (spellings.size() == 1 && !ParseTruth(spellings[0].word)) return true;
  int64_t filled = 0;
  for (const WordCount& each : spellings) filled += each.count;
  // "-" beside "+", and "NA" beside "EU", are words like any other.
  return 2 * filled < rows_ ||
         (IsMostlyMissing(place) && 2 * std::ssize(spellings) > Facts(place).words);
}

bool TrainingTables::IsMostlyMissing(size_t place) const {
  return Facts(place).holds_words() && 2 * Facts(place).words < first().table().rows();
}

bool TrainingTables::HoldsDates(size_t place) {
  return Facts(place).holds_words() &&
         std::ranges::all_of(Spellings(place), IsDate, &WordCount::word);
}

// pandas calls such a column "Unnamed: 0" when it reads and saves the table again.
bool TrainingTables::IsUnnamed(size_t place) const {
  const std::string& name = Facts(place).name;
  return (name.empty() && first().table().has_header()) || absl::StartsWith(name, "Unnamed: ");
}

bool TrainingTables::IsNamedLikeAnId(size_t place) const {
  const std::string key = NameKey(Facts(place).name);
  return IsUnnamed(place) || NamesAnId(Facts(place).name) || key == "date" || key == "timestamp";
}

bool TrainingTables::CountsRows(size_t place) const {
  return Facts(place).counts_rows && Facts(place).numbers > 3;
}

bool TrainingTables::MayBeAKey(size_t place) const {
  return CountsRows(place) ||
         (Facts(place).is_whole && absl::EndsWith(NameKey(Facts(place).name), "id"));
}

bool TrainingTables::IsRowNumber(size_t place) const {
  const ColumnFacts& facts = Facts(place);
  // The index that pandas and R write is in any order once the rows are shuffled.
  if (place == 0 && IsUnnamed(place) && facts.is_whole && !facts.holds_words()) return true;
  return CountsRows(place) && (IsUnnamed(place) || NamesAnId(facts.name));
}

std::optional<size_t> TrainingTables::NamedLikeLabels(const Places& places) const {
  for (const char* name : kLabelNames) {
    const auto named =
        std::ranges::find(places, name, [&](size_t place) { return NameKey(Facts(place).name); });
    if (named != places.end()) return *named;
  }
  return std::nullopt;
}

void TrainingTables::GatherWords(Places places) {
  std::erase_if(places, [&](size_t place) { return spellings_.contains(place); });
  if (places.empty()) return;
  std::vector<absl::flat_hash_map<std::string, size_t>> seen(places.size());
  std::vector<WordCounts> counts(places.size());
  for (const NamedTable& named : tables_) {
    Places here;
    for (const size_t place : places) here.push_back(named.Find(Name(place)));
    About(named.path(), [&] {
      named.table().ForEachRow([&](int64_t row, Cells cells) {
        for (size_t index = 0; index < here.size(); ++index) {
          const absl::string_view cell = cells[here[index]];
          if (cell.empty()) continue;
          const auto [entry, is_new] = seen[index].try_emplace(
              named.table().Word(row, here[index], cell), counts[index].size());
          if (is_new) counts[index].push_back({entry->first, 0, named.path(), row});
          ++counts[index][entry->second].count;
        }
      });
    });
  }
  for (size_t index = 0; index < places.size(); ++index) {
    spellings_[places[index]] = std::move(counts[index]);
  }
}

const WordCounts& TrainingTables::Spellings(size_t place) {
  GatherWords({place});
  return spellings_.at(place);
}

const std::vector<std::string>& TrainingTables::Words(size_t place, Merging merging) {
  const auto [entry, is_new] = words_.try_emplace({place, merging});
  std::vector<std::string>& words = entry->second;
  if (!is_new) return words;
  words = WordsOf(Merged(Spellings(place), merging));
  // False is 0 and true is 1, however they are spelt and whichever of them the rows hold.
  if (std::ranges::all_of(words, [](auto& word) { return ParseTruth(word).has_value(); })) {
    std::vector<std::string> both = {"false", "true"};
    for (const WordCount& each : Merged(Spellings(place), Merging::kAll)) {
      both[ParseTruth(each.word) == true ? 1 : 0] = each.word;
    }
    words = both;
  }
  return words;
}

void TrainingTables::GatherMoments() {
  const std::vector<bool> held_out = split_.HeldOut(rows_);
  int64_t first_sample = 0;
  for (const NamedTable& named : tables_) {
    moments_.push_back(About(
        named.path(), [&] { return TrainingMoments(named.table(), held_out, first_sample); }));
    first_sample += named.table().rows();
  }
}

Feature TrainingTables::NumberFeature(size_t place, bool scales) {
  Feature feature{.column = Name(place)};
  if (scales && moments_.empty()) GatherMoments();
  Moments all;
  for (size_t index = 0; index < tables_.size(); ++index) {
    const size_t here = tables_[index].Find(feature.column);
    if (feature.unit.empty())
      feature.unit = std::string(tables_[index].table().columns()[here].unit);
    if (scales) all.Add(moments_[index][here]);
  }
  if (!std::isfinite(all.variance())) Refuse(Where(place), " holds numbers too large to scale.");
  feature.mean = all.mean();
  const double deviation = std::sqrt(all.variance());
  if (deviation > 0 && !IsRounding(Facts(place), all.mean(), deviation)) {
    feature.deviation = deviation;
  }
  return feature;
}

void TrainingTables::RequireCategories(size_t place) {
  constexpr int64_t kFew = 10;
  const std::vector<std::string>& words = Words(place, Merging::kLikely);
  const int64_t count = std::ssize(words);
  if ((count > kFew || 4 * count > rows_) && AreMeasurements(words)) {
    Refuse(Where(place), " holds numbers with a unit, such as ", Quoted(words[0]),
           ". Move the unit to the header.");
  }
  // Amounts where most rows say "none" or "<0.5", as opposed to codes of which some are digits.
  const int64_t numbers = std::ranges::count_if(words, IsNumber);
  if (Facts(place).holds_words() && numbers > kFew && count > numbers && count <= numbers + 3) {
    const WordCount& text = *std::ranges::find_if_not(Spellings(place), IsNumber, &WordCount::word);
    Refuse(text.path, ": row ", text.row, " of column ", Quoted(Name(place)), " holds ",
           Quoted(text.word), ", which is not a number, as many of its cells are.");
  }
  if (count <= kFew || 2 * count <= rows_) return;
  Refuse(Where(place), " is taken for categories, but its ", rows_, " rows hold ", count,
         " different ones: ", QuotedList(words, 3),
         ". Leave it out with --ignore, or name the labels' column with --target.");
}

void TrainingTables::RequireNoAmounts(size_t place) {
  const WordCounts& spellings = Spellings(place);
  if (spellings.size() <= 2 || !std::ranges::all_of(spellings, IsAnAmount, &WordCount::word))
    return;
  Refuse(Where(place), " holds amounts such as ", Quoted(spellings[0].word),
         ". Write them in one currency, and move its name to the header.");
}

void TrainingTables::RequireWholeClasses(size_t place) const {
  if (Facts(place).holds_words() || (Facts(place).is_whole && Facts(place).words == 0)) return;
  const Table& table = first().table();
  About(first().path(), [&] {
    table.ForEachRow([&](int64_t row, Cells cells) {
      const double number = ParseNumber(cells[place]) ? table.Number(row, place, cells[place]) : 0;
      if (number == std::trunc(number)) return;
      Refuse(table.Place(row, place), " holds ", Quoted(cells[place]), ", which is no class. ",
             "If the labels are in another column, name it with --target.");
    });
  });
}

}  // namespace flatgrad::runtime
