// The words of a column of categories or classes, in the spellings that people give them. Internal;
// an unknown word is refused (refusal.h).
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/refusal.h"
#include "graph/preparation.h"
#include "runtime/transform/values/feed.h"

namespace flatgrad::runtime {

struct WordCount {
  std::string word;
  int64_t count = 0;
  absl::string_view path;  // Where it comes first.
  int64_t row = 0;         // 0 for a folder.

  // Whether it is few enough beside a count of `usual` to be a slip of the hand.
  bool IsRare(int64_t usual) const { return (count == 1 && usual >= 3) || 20 * count <= usual; }
};

using WordCounts = std::vector<WordCount>;

std::vector<std::string> WordsOf(const WordCounts& counts);

// Which spellings are one word, of those that differ only in letter case, spacing, a final full
// stop or the way a number is written.
enum class Merging : uint8_t {
  kLikely,  // Not those of one or two letters, as "a" and "A", unless all but one are rare.
  kNone,
  kAll,
  kNoGaps,  // As kLikely, but without "NA" and the like, unless those may be words (see below).
};

// Whether "NA" or "-" may be a word like the others, as it is beside "EU" or "+".
bool AreCodes(const WordCounts& spellings);

// Each word in its commonest spelling, in natural order.
WordCounts Merged(const WordCounts& spellings, Merging merging);

// Says which of `spellings` went into another of `words`, and which of those are alike.
void WarnOfSpellings(const WordCounts& spellings, absl::Span<const std::string> words,
                     absl::string_view where, Warnings& warnings);

// Finds a word as it is spelt, or else the only one that is another spelling of it.
class WordFinder {
 public:
  explicit WordFinder(absl::Span<const std::string> words);
  std::optional<int64_t> Find(const std::string& word) const;

 private:
  absl::flat_hash_map<std::string, int64_t> by_word_;
  absl::flat_hash_map<std::string, std::optional<int64_t>> by_key_;
};

// Writes the words of one feature into samples.
class WordCoder {
 public:
  explicit WordCoder(const Feature& feature) : feature_(feature), finder_(feature.words) {}
  std::optional<int64_t> Find(const std::string& word) const { return finder_.Find(word); }
  // Both refuse a word that training did not meet. `array` must be zeros from `offset` on.
  int64_t NumberOf(const std::string& word) const;
  void Write(const std::string& word, Tensor& array, int64_t offset) const;

 private:
  const Feature& feature_;
  WordFinder finder_;
};

}  // namespace flatgrad::runtime
