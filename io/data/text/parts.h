// The steps of a tokenizer, each made from its part of the file. Text is cut at the added tokens,
// normalized, and split into words, which the model turns into tokens. Internal; none of these
// changes once it is made.
#pragma once

#include <array>
#include <functional>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "io/data/text/tokenizer_file.h"

namespace flatgrad::text {

// normalizers.cc. It appends its result.
using Normalizer = std::function<void(absl::string_view text, std::string& to)>;
std::vector<Normalizer> NormalizersIn(const Json& root);
std::string Normalized(absl::Span<const Normalizer> normalizers, absl::string_view text);
// Puts `content` in the place of each match. Refuses (refusal.h) a result of over `most` bytes.
void AppendReplaced(absl::string_view text, const Pattern& pattern, absl::string_view content,
                    size_t most, std::string& to);
// The most bytes that any steps may make of a text.
inline size_t MostBytesFrom(absl::string_view text) { return 32 * text.size() + kMaxTokenBytes; }

// splitters.cc. No word is empty. `is_first` says that it starts the whole text.
using TakeWord = absl::FunctionRef<void(absl::string_view word, bool is_first)>;
using Splitter = std::function<void(absl::string_view text, bool is_first, TakeWord take)>;
std::vector<Splitter> SplittersIn(const Json& root);
// Of a step of that type: "always", "first" or "never".
std::string PrependScheme(const Json& metaspace);

// decoder.cc. It appends the text of `token`. Once steps have been fused, that is any stretch.
struct DecodingState {
  int64_t seen = 0;
  std::string held;
};
struct DecodingStep {
  using Give = absl::FunctionRef<void(absl::string_view)>;
  std::function<void(absl::string_view token, DecodingState& state, Give give)> take;
  std::function<void(DecodingState& state, Give give)> finish;
};
std::vector<DecodingStep> DecodingStepsIn(const Json& root);

inline constexpr Token kUnknown = -1;

struct Vocabulary {
  Token Find(absl::string_view spelling) const {
    const auto found = tokens.find(spelling);
    return found == tokens.end() ? kUnknown : found->second;
  }
  // The same, but plain text never gives a special token.
  Token Find(absl::string_view spelling, Specials specials) const {
    const Token token = Find(spelling);
    return token == kUnknown || Allows(token, specials) ? token : kUnknown;
  }
  bool Allows(Token token, Specials specials) const {
    return specials == Specials::kRecognised || !is_special[token];
  }

  absl::flat_hash_map<absl::string_view, Token> tokens;  // The model's own.
  // By token, with the added ones. A gap has no spelling.
  std::vector<absl::string_view> spellings;
  std::vector<bool> is_special;
};

// word_models.cc.
class WordModel {
 public:
  // `vocabulary` must outlive it.
  static std::unique_ptr<const WordModel> Of(const TokenizerFile& file,
                                             const Vocabulary& vocabulary);
  virtual ~WordModel() = default;

  // The size of the word's first part, whose tokens do not depend on the rest.
  virtual size_t FirstPart(absl::string_view word) const { return word.size(); }
  virtual void Append(absl::string_view word, Specials specials, Tokens& tokens) const = 0;
};

// added_tokens.cc. Tokens that are found in the text as a whole, before it is split.
class AddedTokens {
 public:
  struct Entry {
    Token token;
    bool is_special;
    bool is_a_word;  // Only where no letter or digit touches it.
    bool takes_space_before;
    bool takes_space_after;
  };
  struct Match {
    size_t begin;
    size_t end;
    Token token;  // kUnknown, at the text's end, if there is none.
  };
  // Whether a special token may be spelt out in that range.
  using Trusts = absl::FunctionRef<bool(size_t begin, size_t end)>;

  // It keeps the view.
  void Add(absl::string_view spelling, Entry entry);
  // The first, and of those the longest, that starts at or after `from`.
  Match Next(absl::string_view text, size_t from, Trusts trusts) const;

 private:
  absl::flat_hash_map<absl::string_view, Entry> entries_;
  std::array<std::vector<size_t>, 256> sizes_;  // By first byte, the longest first.
};

// One part of a template.
struct FramePart {
  int text;  // 0 or 1, or else -1 for `tokens`.
  uint8_t segment = 0;
  Tokens tokens;
};

struct Tokenizer::Parts {
  TextList spellings;  // The vocabulary looks into these two.
  TextList added_spellings;
  Vocabulary vocabulary;
  absl::flat_hash_map<absl::string_view, Token> added_by_spelling;

  // Those that are sought as the text is written, and once it is normalized. A text in pieces has
  // all its special tokens sought as it is written, where their places are known.
  AddedTokens written;
  AddedTokens normalized;
  AddedTokens written_in_pieces;

  std::vector<Normalizer> normalizers;
  std::vector<Splitter> splitters;
  std::unique_ptr<const WordModel> model;

  std::vector<FramePart> single = {{0}};
  std::vector<FramePart> pair = {{0}, {1, 1}};
  int64_t longest = 0;
  bool cuts_start = false;
  int only_cut = -1;  // Which of a pair is cut, or else the longer.
  std::optional<Token> padding;

  std::vector<DecodingStep> decoding;
  absl::Status undecodable;  // Why there are no such steps. Encoding needs none.
};

}  // namespace flatgrad::text
