// The four ways in which a word becomes tokens.
#include <bitset>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "base/refusal.h"
#include "io/data/text/parts.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

constexpr absl::string_view kSpaceMark = "\xE2\x96\x81";  // SentencePiece's, U+2581.

// What stands for text that the vocabulary lacks.
class Fallback {
 public:
  Fallback(const Json& model, const Vocabulary& vocabulary, Token unknown) : unknown_(unknown) {
    for (int byte = 0; byte < 256 && SwitchIn(model, "byte_fallback", false); ++byte) {
      bytes_.push_back(vocabulary.Find(absl::StrFormat("<0x%02X>", byte)));
    }
  }

  // One token for each byte, if there are such.
  bool AppendBytes(absl::string_view text, Tokens& tokens) const {
    const auto token_of = [&](char byte) { return bytes_[static_cast<uint8_t>(byte)]; };
    if (bytes_.empty() || std::ranges::count(text, kUnknown, token_of) > 0) return false;
    for (const char byte : text) tokens.push_back(token_of(byte));
    return true;
  }

  Token UnknownFor(absl::string_view text) const {
    if (unknown_ != kUnknown) return unknown_;
    Refuse("the tokenizer has no token for ", Quoted(text.substr(0, 60)),
           ", and none for unknown text.");
  }

 private:
  Token unknown_;
  Tokens bytes_;
};

Fallback FallbackByName(const Json& model, const Vocabulary& vocabulary) {
  return {model, vocabulary, vocabulary.Find(TextIn(model, "unk_token"))};
}

class WholeWords final : public WordModel {
 public:
  WholeWords(const Json& model, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary), fallback_(FallbackByName(model, vocabulary)) {}

  void Append(absl::string_view word, Specials specials, Tokens& tokens) const override {
    const Token token = vocabulary_.Find(word, specials);
    tokens.push_back(token != kUnknown ? token : fallback_.UnknownFor(word));
  }

 private:
  const Vocabulary& vocabulary_;
  const Fallback fallback_;
};

// Takes the longest known start again and again. A word with any other part is unknown as a whole.
class WordPiece final : public WordModel {
 public:
  WordPiece(const Json& model, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        fallback_(FallbackByName(model, vocabulary)),
        prefix_(TextIn(model, "continuing_subword_prefix", "##")),
        most_characters_(NumberIn(model, "max_input_chars_per_word", 100)) {
    for (const auto& [spelling, token] : vocabulary.tokens) {
      longest_ = std::max(longest_, spelling.size());
    }
  }

  void Append(absl::string_view word, Specials specials, Tokens& tokens) const override {
    const size_t before = tokens.size();
    const int64_t characters = std::ssize(word) - std::ranges::count_if(word, IsContinuation);
    if (characters <= most_characters_ && AppendPieces(word, specials, tokens)) return;
    tokens.resize(before);
    tokens.push_back(fallback_.UnknownFor(word));
  }

 private:
  bool AppendPieces(absl::string_view rest, Specials specials, Tokens& tokens) const {
    std::string piece;
    for (size_t prefix = 0; !rest.empty(); prefix = prefix_.size()) {
      piece.assign(prefix_, 0, prefix);
      absl::StrAppend(&piece, rest.substr(0, longest_));
      Token token = kUnknown;
      for (; piece.size() > prefix; piece.pop_back()) {
        const size_t size = piece.size() - prefix;
        if (size < rest.size() && IsContinuation(rest[size])) continue;
        token = vocabulary_.Find(piece, specials);
        if (token != kUnknown) break;
      }
      if (token == kUnknown) return false;
      tokens.push_back(token);
      rest.remove_prefix(piece.size() - prefix);
    }
    return true;
  }

  const Vocabulary& vocabulary_;
  const Fallback fallback_;
  const std::string prefix_;
  const int64_t most_characters_;
  size_t longest_ = 0;
};

// Starts from characters, and joins the neighbours whose merge comes first in the file's list.
class BytePairs final : public WordModel {
 public:
  BytePairs(const Json& model, const TextList& merges, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        fallback_(FallbackByName(model, vocabulary)),
        prefix_(TextIn(model, "continuing_subword_prefix")),
        suffix_(TextIn(model, "end_of_word_suffix")),
        has_unknown_(!FieldOf(model, "unk_token").is_null()),
        fuses_unknown_(SwitchIn(model, "fuse_unk", false)),
        prefers_words_(SwitchIn(model, "ignore_merges", false)) {
    const Json& dropout = FieldOf(model, "dropout");
    Require(dropout.is_null() || dropout.get<double>() == 0,
            "BPE with \"dropout\" is not supported, since its tokens are random.");
    // With no token for unknown text, that is dropped, and its neighbours may merge.
    if (prefers_words_ || !has_unknown_ || !prefix_.empty() || !suffix_.empty() ||
        vocabulary.Find(kSpaceMark) == kUnknown) {
      joins_mark_.set();
    }
    merges_.reserve(merges.size() / 2);
    std::string joined;
    for (size_t at = 0; at < merges.size(); at += 2) {
      const absl::string_view left = merges[at];
      const absl::string_view right = merges[at + 1];
      joined.assign(left.data(), left.size());
      absl::StrAppend(&joined, right.substr(std::min(prefix_.size(), right.size())));
      const Token tokens[] = {vocabulary.Find(left), vocabulary.Find(right),
                              vocabulary.Find(joined)};
      if (std::ranges::count(tokens, kUnknown) > 0 || left.empty()) {
        Refuse("the merge of ", Quoted(left), " and ", Quoted(right),
               " needs a token that the vocabulary lacks.");
      }
      merges_[Key(tokens[0], tokens[1])] = {static_cast<uint32_t>(at / 2), tokens[2]};
      if (!absl::StartsWith(right, kSpaceMark)) continue;
      joins_mark_.set(static_cast<uint8_t>(left.back()));
      // Such a token may stand for other text than its spelling.
      if (absl::StrContains(left, "<0x") || vocabulary.is_special[tokens[0]]) joins_mark_.set();
    }
  }

  // SentencePiece's kind gets a whole text as one word, but few merges reach across a space.
  size_t FirstPart(absl::string_view word) const override {
    if (joins_mark_.all()) return word.size();
    size_t at = word.find(kSpaceMark, 1);
    while (at != std::string::npos && joins_mark_[static_cast<uint8_t>(word[at - 1])]) {
      at = word.find(kSpaceMark, at + 1);
    }
    return std::min(at, word.size());
  }

  void Append(absl::string_view word, Specials specials, Tokens& tokens) const override {
    const Token whole = prefers_words_ ? vocabulary_.Find(word, specials) : kUnknown;
    if (whole != kUnknown) return tokens.push_back(whole);
    const size_t first = tokens.size();
    AppendCharacters(word, specials, tokens);
    Merge(absl::MakeSpan(tokens).subspan(first), specials);
    tokens.erase(std::remove(tokens.begin() + static_cast<int64_t>(first), tokens.end(), kUnknown),
                 tokens.end());
  }

 private:
  struct Merger {
    uint32_t rank;
    Token token;
  };

  static uint64_t Key(uint64_t first, uint64_t second) { return first << 32 | second; }

  void AppendCharacters(absl::string_view word, Specials specials, Tokens& tokens) const {
    std::string marked;
    bool follows_unknown = false;
    for (size_t at = 0; at < word.size(); at += CharacterSize(word[at])) {
      absl::string_view character = word.substr(at, CharacterSize(word[at]));
      if (!prefix_.empty() || !suffix_.empty()) {
        character = marked = absl::StrCat(at > 0 ? prefix_ : "", character,
                                          at + character.size() == word.size() ? suffix_ : "");
      }
      const Token token = vocabulary_.Find(character, specials);
      if (token != kUnknown) tokens.push_back(token);
      const bool is_unknown = token == kUnknown && !fallback_.AppendBytes(character, tokens);
      if (is_unknown && has_unknown_ && !(fuses_unknown_ && follows_unknown)) {
        tokens.push_back(fallback_.UnknownFor(character));
      }
      follows_unknown = is_unknown;
    }
  }

  // A token that is merged into the one before it becomes kUnknown.
  void Merge(absl::Span<Token> tokens, Specials specials) const {
    struct Neighbours {
      uint32_t before;
      uint32_t after;
    };
    const auto count = static_cast<uint32_t>(tokens.size());
    absl::InlinedVector<Neighbours, 32> links(count);
    absl::InlinedVector<uint64_t, 64> heap;  // Of ranks and places, the lowest first.
    const auto merger_at = [&](uint32_t place) -> const Merger* {
      if (place >= count || tokens[place] == kUnknown || links[place].after >= count)
        return nullptr;
      const auto found = merges_.find(Key(tokens[place], tokens[links[place].after]));
      return found != merges_.end() && vocabulary_.Allows(found->second.token, specials)
                 ? &found->second
                 : nullptr;
    };
    const auto offer = [&](uint32_t place) {
      const Merger* merger = merger_at(place);
      if (merger == nullptr) return;
      heap.push_back(Key(merger->rank, place));
      std::ranges::push_heap(heap, std::greater());
    };
    for (uint32_t place = 0; place < count; ++place) {
      links[place] = {place - 1, place + 1};
      offer(place);
    }
    while (!heap.empty()) {
      std::ranges::pop_heap(heap, std::greater());
      const uint64_t offered = heap.back();
      heap.pop_back();
      const auto place = static_cast<uint32_t>(offered);
      const Merger* merger = merger_at(place);
      if (merger == nullptr || Key(merger->rank, place) != offered) continue;
      Neighbours& link = links[place];
      tokens[place] = merger->token;
      tokens[link.after] = kUnknown;
      link.after = links[link.after].after;
      if (link.after < count) links[link.after].before = place;
      offer(link.before);
      offer(place);
    }
  }

  const Vocabulary& vocabulary_;
  const Fallback fallback_;
  const std::string prefix_;
  const std::string suffix_;
  const bool has_unknown_;
  const bool fuses_unknown_;
  const bool prefers_words_;
  absl::flat_hash_map<uint64_t, Merger> merges_;
  std::bitset<256> joins_mark_;  // The bytes after which a merge may take in a kSpaceMark.
};

// Takes the pieces whose scores have the highest sum.
class Unigram final : public WordModel {
 public:
  Unigram(const Json& model, std::vector<double> scores, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        scores_(std::move(scores)),
        unknown_(static_cast<Token>(NumberIn(model, "unk_id", kUnknown))),
        unknown_score_(std::ranges::min(scores_) - kUnknownPenalty),
        fallback_(model, vocabulary, unknown_) {
    Require(unknown_ < std::ssize(scores_), "its \"unk_id\" is not in the vocabulary.");
    for (const auto& [spelling, token] : vocabulary.tokens) {
      Require(spelling.size() <= kMaxPieceBytes, "a piece is longer than the limit of ",
              kMaxPieceBytes, " bytes.");
      if (spelling.empty()) continue;
      uint16_t& reach = reaches_[StartOf(spelling)];
      reach = std::max(reach, static_cast<uint16_t>(spelling.size()));
    }
  }

  void Append(absl::string_view word, Specials specials, Tokens& tokens) const override {
    const Paths paths = BestPaths(word, specials);
    const size_t first = tokens.size();
    for (size_t end = word.size(), begin = 0; end > 0; end = begin) {
      begin = paths[end].begin;
      if (paths[end].token != unknown_) {
        tokens.push_back(paths[end].token);
        continue;
      }
      while (begin > 0 && paths[begin].token == unknown_) begin = paths[begin].begin;
      const absl::string_view text = word.substr(begin, end - begin);
      const auto before = std::ssize(tokens);
      if (vocabulary_.Find(text, specials) != kUnknown || !fallback_.AppendBytes(text, tokens)) {
        tokens.push_back(fallback_.UnknownFor(text));
      }
      std::reverse(tokens.begin() + before, tokens.end());
    }
    std::reverse(tokens.begin() + static_cast<int64_t>(first), tokens.end());
  }

 private:
  static constexpr double kUnknownPenalty = 10;  // As in SentencePiece.
  static constexpr size_t kMaxPieceBytes = 512;
  static constexpr int kStartBits = 18;

  // The best way to the end of one piece.
  struct Path {
    double score = 0;
    uint32_t begin = UINT32_MAX;
    Token token = kUnknown;
  };
  using Paths = absl::InlinedVector<Path, 64>;

  // A hash of the first two characters.
  static size_t StartOf(absl::string_view text) {
    const uint64_t first = TakeCharacter(text);
    const uint64_t second = text.empty() ? 0 : TakeCharacter(text);
    return (first << 21 | second) * 0x9E37'79B9'7F4A'7C15 >> (64 - kStartBits);
  }

  Paths BestPaths(absl::string_view word, Specials specials) const {
    Paths paths(word.size() + 1);
    for (uint32_t begin = 0; begin < word.size(); begin += CharacterSize(word[begin])) {
      const absl::string_view rest = word.substr(begin);
      const size_t shortest = CharacterSize(rest[0]);
      const size_t longest = std::clamp<size_t>(reaches_[StartOf(rest)], shortest, rest.size());
      for (size_t size = shortest; size <= longest; ++size) {
        if (size < rest.size() && IsContinuation(rest[size])) continue;
        const Token token = vocabulary_.Find(rest.substr(0, size), specials);
        if (token == kUnknown && size > shortest) continue;
        const double score =
            paths[begin].score + (token == kUnknown ? unknown_score_ : scores_[token]);
        Path& path = paths[begin + size];
        if (path.begin == UINT32_MAX || score > path.score) {
          path = {score, begin, token == kUnknown ? unknown_ : token};
        }
      }
    }
    return paths;
  }

  const Vocabulary& vocabulary_;
  const std::vector<double> scores_;
  const Token unknown_;
  const double unknown_score_;
  const Fallback fallback_;
  // By StartOf, the size of the longest piece. It prunes as a trie would, and is made at once.
  std::vector<uint16_t> reaches_ = std::vector<uint16_t>(size_t{1} << kStartBits);
};

}  // namespace

std::unique_ptr<const WordModel> WordModel::Of(const TokenizerFile& file,
                                               const Vocabulary& vocabulary) {
  const Json& model = FieldOf(file.root, "model");
  // Older files name no type.
  const std::string type = TextIn(model, "type",
                                  file.has_scores                              ? "Unigram"
                                  : model.contains("max_input_chars_per_word") ? "WordPiece"
                                  : file.merges.size() > 0                     ? "BPE"
                                                                               : "WordLevel");
  Require(file.has_scores == (type == "Unigram"),
          "its vocabulary does not suit a model of the type ", Quoted(type), ".");
  if (type == "Unigram") return std::make_unique<Unigram>(model, file.numbers, vocabulary);
  if (type == "BPE") return std::make_unique<BytePairs>(model, file.merges, vocabulary);
  if (type == "WordPiece") return std::make_unique<WordPiece>(model, vocabulary);
  if (type == "WordLevel") return std::make_unique<WholeWords>(model, vocabulary);
  RefuseWith(absl::StatusCode::kUnimplemented,
             absl::StrCat("its model ", Quoted(type), " is not supported."));
}

}  // namespace flatgrad::text
