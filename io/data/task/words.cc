#include "io/data/task/words.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "base/wording.h"
#include "io/data/tables/cell.h"

namespace flatgrad::runtime {
namespace {

// What the spellings of one word share. An apostrophe before it tells a spreadsheet that it is
// text.
std::string SpellingKey(const std::string& word) {
  const absl::string_view bare = absl::StripSuffix(absl::StripPrefix(word, "'"), ".");
  if (const std::optional<bool> truth = ParseTruth(bare)) return *truth ? "1" : "0";
  const CellNumber number = ParseNumber(bare);
  const double value = number.Preferring(/*comma=*/false);
  if (number && number.unit.empty() && std::abs(value) < kMostExactWhole) {
    return absl::StrFormat("%.17g", value);
  }
  return bare.empty() ? word : Squeezed(bare);
}

// Letters and genotypes are told apart by their case.
bool MayBeACode(const std::string& key) {
  const auto starts_letter = [](char byte) { return (byte & 0xC0) != 0x80; };
  return std::ranges::count_if(key, starts_letter) <= 2 && key != "no" && !ParseNumber(key);
}

void SortByWord(WordCounts& counts) {
  std::ranges::sort(counts, [](const WordCount& a, const WordCount& b) {
    return strverscmp(a.word.c_str(), b.word.c_str()) < 0;
  });
}

}  // namespace

std::vector<std::string> WordsOf(const WordCounts& counts) {
  std::vector<std::string> words(counts.size());
  std::ranges::transform(counts, words.begin(), &WordCount::word);
  return words;
}

bool AreCodes(const WordCounts& spellings) {
  return std::ranges::all_of(spellings, [](const WordCount& each) {
    const std::string& word = each.word;
    return IsMissing(word) || (word.size() <= 5 && !IsNumber(word) && !ParseTruth(word) &&
                               std::ranges::none_of(word, absl::ascii_islower));
  });
}

WordCounts Merged(const WordCounts& spellings, Merging merging) {
  const bool drops_gaps = merging == Merging::kNoGaps && !AreCodes(spellings);
  if (merging == Merging::kNoGaps) merging = Merging::kLikely;
  absl::flat_hash_map<std::string, WordCounts> groups;
  for (const WordCount& each : spellings) {
    if (!drops_gaps || !IsMissing(each.word)) groups[SpellingKey(each.word)].push_back(each);
  }
  WordCounts words;
  for (auto& [key, group] : groups) {
    SortByWord(group);
    WordCount commonest = *std::ranges::max_element(group, {}, &WordCount::count);
    const auto is_rare = [&](const WordCount& each) { return each.IsRare(commonest.count); };
    const bool has_only_slips = std::ranges::count_if(group, is_rare) + 1 == std::ssize(group);
    if (merging == Merging::kNone ||
        (merging == Merging::kLikely && MayBeACode(key) && !has_only_slips)) {
      words.insert(words.end(), group.begin(), group.end());
      continue;
    }
    commonest.count = 0;
    for (const WordCount& each : group) commonest.count += each.count;
    words.push_back(std::move(commonest));
  }
  SortByWord(words);
  return words;
}

void WarnOfSpellings(const WordCounts& spellings, absl::Span<const std::string> words,
                     absl::string_view where, Warnings& warnings) {
  const WordFinder finder(words);
  std::vector<int64_t> spelt(words.size());
  absl::flat_hash_map<std::string, int64_t> sharing_key;
  for (const std::string& word : words) ++sharing_key[SpellingKey(word)];
  for (const WordCount& each : spellings) {
    if (const auto code = finder.Find(each.word)) ++spelt[*code];
  }
  std::vector<std::string> merged;
  std::vector<std::string> apart;
  for (const std::string& word : WordsOf(Merged(spellings, Merging::kNone))) {
    const auto code = finder.Find(word);
    if (code && spelt[*code] > 1 && words[*code] != word) merged.push_back(word);
    if (code && sharing_key[SpellingKey(word)] > 1) apart.push_back(word);
  }
  if (!merged.empty()) {
    warnings.push_back(absl::StrCat(where, ": took ", QuotedList(merged, 4),
                                    " for other spellings of its words."));
  }
  if (!apart.empty()) {
    warnings.push_back(absl::StrCat(where, ": kept ", QuotedList(apart, 6),
                                    " apart, though some are spelt alike."));
  }
}

WordFinder::WordFinder(absl::Span<const std::string> words) {
  for (int64_t code = 0; code < std::ssize(words); ++code) {
    by_word_.emplace(Composed(words[code]), code);
    const auto [entry, is_new] = by_key_.emplace(SpellingKey(words[code]), code);
    if (!is_new) entry->second.reset();
  }
}

std::optional<int64_t> WordFinder::Find(const std::string& word) const {
  if (const auto exact = by_word_.find(word); exact != by_word_.end()) return exact->second;
  const auto alike = by_key_.find(SpellingKey(word));
  return alike == by_key_.end() ? std::nullopt : alike->second;
}

int64_t WordCoder::NumberOf(const std::string& word) const {
  const std::optional<int64_t> code = finder_.Find(word);
  if (!code) {
    Refuse("the training data had no ", Quoted(word), ", but ", QuotedList(feature_.words), ".",
           DidYouMean(word, feature_.words));
  }
  return *code;
}

void WordCoder::Write(const std::string& word, Tensor& array, int64_t offset) const {
  if (feature_.one_hot) return array.Set(offset + NumberOf(word), 1);
  array.Set(offset, static_cast<double>(NumberOf(word)));
}

}  // namespace flatgrad::runtime
