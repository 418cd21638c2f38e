#include "io/data/columns/training_tables.h"

#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "base/one_of.h"
#include "base/wording.h"
#include "io/data/tables/dates.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kFew = 10;  // Words, which may be categories however rare they are.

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

TrainingTables::TrainingTables(absl::Span<NamedTable> tables, const ValidationSplit& split)
    : tables_(tables), split_(split) {
  for (const NamedTable& named : tables) rows_ += named.table().rows();
}

std::string TrainingTables::Where(size_t place) const {
  return absl::StrCat(first().path(), ": column ", Quoted(Name(place)));
}

void TrainingTables::SkipUnlabelled(const Places& targets, absl::Span<const std::string> classes,
                                    Warnings& warnings) {
  const std::vector<std::string> names = NamesAt(targets);
  bool has_skipped = false;
  for (NamedTable& named : tables_) has_skipped |= named.SkipUnlabelled(names, classes, warnings);
  if (!has_skipped) return;
  rows_ = 0;
  for (const NamedTable& named : tables_) rows_ += named.table().rows();
  spellings_.clear();
  words_.clear();
  readings_.clear();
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

bool TrainingTables::HardlyRepeats(size_t place) {
  const WordCounts& spellings = Spellings(place);
  int64_t cells = 0;
  for (const WordCount& each : spellings) cells += IsMissing(each.word) ? 0 : each.count;
  const int64_t kinds = std::ssize(spellings);
  if (NamesAnId(Facts(place).name)) return 5 * kinds > cells;
  return kinds > kFew ? 2 * kinds > cells : kinds > 2 && kinds >= cells;
}

bool TrainingTables::HasGaps(size_t place) const {
  return std::ranges::any_of(tables_, [&](const NamedTable& named) {
    const ColumnFacts& facts = named.table().columns()[named.Find(Name(place))];
    return facts.numbers + facts.dates < named.table().rows();
  });
}

bool TrainingTables::IsNamedLikeAnId(size_t place) const {
  const std::string key = NameKey(Facts(place).name);
  return first().IsUnnamed(place) || NamesAnId(Facts(place).name) || key == "date" ||
         key == "timestamp";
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
  if (place == 0 && first().IsUnnamed(place) && facts.is_whole && !facts.holds_words()) return true;
  return CountsRows(place) && (first().IsUnnamed(place) || NamesAnId(facts.name));
}

bool TrainingTables::IsKey(size_t place) {
  const ColumnFacts& facts = Facts(place);
  const std::string key = NameKey(facts.name);
  const absl::string_view last_word = absl::string_view(key).substr(key.find_last_of(" -") + 1);
  const bool is_named =
      IsOneOf(last_word, {"no", "nr", "number", "key", "code", "#", "row", "serial"}) ||
      absl::EndsWith(key, "id");
  // These count the rows too, and yet measure something.
  if (IsOneOf(last_word,
              {"x", "t", "time", "step", "hour", "day", "week", "month", "year", "age"}) ||
      (place > 0 && !is_named) || facts.holds_words() || !facts.is_whole) {
    return false;
  }
  // Whole numbers that are drawn evenly from a range of 3.5 deviations share so many values.
  const auto rows = static_cast<double>(first().table().rows());
  const double repeats = rows * rows / (7 * std::sqrt(facts.moments.variance()));
  if (!is_named && repeats < 10) return false;
  return CountsRows(place) || (rows >= 20 && std::ssize(Spellings(place)) == rows_);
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
      if (const std::optional<bool> truth = ParseTruth(each.word)) both[*truth ? 1 : 0] = each.word;
    }
    words = both;
  }
  return words;
}

DateOrder TrainingTables::OrderOfDates(size_t place) const {
  for (const NamedTable& named : tables_) {
    const DateOrder order = named.table().OrderOfDates(named.Find(Name(place)));
    if (order != DateOrder::kUnknown) return order;
  }
  return DateOrder::kUnknown;
}

// By the first table's columns. This table's rows are the samples from `first_sample` on.
std::vector<Reading> TrainingTables::ReadTrainedOn(const NamedTable& named,
                                                   const std::vector<bool>& held_out,
                                                   int64_t first_sample, bool with_dates) const {
  struct Wanted {
    size_t place;
    size_t here;
    std::optional<DateOrder> order;  // Of dates.
  };
  const Table& table = named.table();
  const bool holds_out = std::ranges::count(held_out, true) > 0;
  std::vector<Reading> readings(first().names().size());
  std::vector<Wanted> wanted;
  for (size_t place = 0; place < readings.size(); ++place) {
    const std::optional<size_t> here = named.Seek(Name(place));
    if (!here) continue;
    if (with_dates && Facts(place).holds_dates()) {
      const DateOrder own = table.OrderOfDates(*here);
      wanted.push_back({place, *here, own != DateOrder::kUnknown ? own : OrderOfDates(place)});
    } else if (holds_out) {
      wanted.push_back({place, *here});
    } else {  // The table's own survey serves.
      readings[place] = {table.columns()[*here].moments, table.columns()[*here].is_whole};
    }
  }
  if (wanted.empty()) return readings;
  int64_t sample = first_sample;
  table.ForEachRow([&](int64_t row, Cells cells) {
    if (held_out[sample++]) return;
    // A bad cell is left for the encoding to refuse, since its column may not be used.
    for (const auto& [place, here, order] : wanted) {
      const double value = order ? ParseDate(cells[here]).Preferring(*order)
                                 : table.Parsed(row, here, cells[here])
                                       .Preferring(table.columns()[here].decimal == ',');
      if (!std::isnan(value)) readings[place].Add(value);
    }
  });
  return readings;
}

Reading TrainingTables::TrainedOn(size_t place) {
  if (readings_.empty() || (Facts(place).holds_dates() && !has_read_dates_)) {
    has_read_dates_ = Facts(place).holds_dates();
    readings_.clear();
    const std::vector<bool> held_out = split_.HeldOut(rows_);
    int64_t first_sample = 0;
    for (const NamedTable& named : tables_) {
      readings_.push_back(About(named.path(), [&] {
        return ReadTrainedOn(named, held_out, first_sample, has_read_dates_);
      }));
      first_sample += named.table().rows();
    }
  }
  Reading all;
  for (const std::vector<Reading>& readings : readings_) {
    all.moments.Add(readings[place].moments);
    all.is_whole &= readings[place].is_whole;
  }
  return all;
}

Feature TrainingTables::NumberFeature(size_t place, bool scales) {
  Feature feature{.column = Name(place)};
  for (const NamedTable& named : tables_) {
    const absl::string_view unit = named.table().columns()[named.Find(feature.column)].unit;
    if (feature.unit.empty()) feature.unit = std::string(unit);
  }
  const Moments all = scales ? TrainedOn(place).moments : Moments();
  if (!std::isfinite(all.variance())) Refuse(Where(place), " holds numbers too large to scale.");
  feature.mean = all.mean();
  const double deviation = std::sqrt(all.variance());
  if (deviation > 0 && !IsRounding(Facts(place), all.mean(), deviation)) {
    feature.deviation = deviation;
  }
  return feature;
}

Feature TrainingTables::FilledFeature(size_t place, bool scales) {
  Feature feature = NumberFeature(place, scales);
  feature.stand_in = TrainedOn(place).moments.mean();
  if (!Facts(place).holds_dates()) return feature;
  feature.part = CellPart::kDays;
  feature.date_order = OrderOfDates(place);
  return feature;
}

Feature TrainingTables::WordFeature(size_t place, Merging merging, bool one_hot) {
  return {.column = Name(place), .words = Words(place, merging), .one_hot = one_hot};
}

double TrainingTables::UsualWord(size_t place, absl::Span<const std::string> words) {
  const WordFinder finder(words);
  std::vector<double> counts(words.size());
  for (const WordCount& each : Spellings(place)) {
    if (const auto code = finder.Find(each.word)) counts[*code] += static_cast<double>(each.count);
  }
  if (words.size() == 2) return counts[1] / std::max(counts[0] + counts[1], 1.0);
  return static_cast<double>(std::ranges::max_element(counts) - counts.begin());
}

void TrainingTables::RequireNoMeasurements(size_t place) {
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
}

void TrainingTables::RequireCategories(size_t place) {
  RequireNoMeasurements(place);
  const std::vector<std::string>& words = Words(place, Merging::kLikely);
  const int64_t count = std::ssize(words);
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
      const absl::string_view cell = cells[place];
      const double number = table.Parsed(row, place, cell) ? table.Number(row, place, cell) : 0;
      if (number == std::trunc(number)) return;
      Refuse(table.Place(row, place), " holds ", Quoted(table.Text(row, place, cell)),
             ", which is no class. ",
             "If the labels are in another column, name it with --target.");
    });
  });
}

}  // namespace flatgrad::runtime
