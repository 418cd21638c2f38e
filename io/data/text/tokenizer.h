// Turns text into tokens and back, as a tokenizer.json of Hugging Face's says. Internal; a bad
// file, a part of one that is not supported, and text that is not UTF-8 are refused (refusal.h).
// Link flatgrad_text.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace flatgrad::text {

using Token = int32_t;
using Tokens = std::vector<Token>;
using TokenSpan = absl::Span<const Token>;

// Whether a special token that is spelt out, such as "<|im_end|>", becomes that token.
enum class Specials : uint8_t { kRecognised, kPlainText };

// A stretch of one text. Pieces are tokenized together, as if they were joined.
struct Piece {
  std::string text;
  Specials specials = Specials::kPlainText;
};

// What a model takes for one text or a pair.
struct Framed {
  Tokens tokens;
  std::vector<uint8_t> segments;  // One for each token.
  int64_t cut = 0;                // How many were dropped.
};

// It never changes, so threads may share it.
class Tokenizer {
 public:
  struct Parts;  // parts.h

  explicit Tokenizer(absl::string_view json);
  ~Tokenizer();

  // The text's own tokens. For many texts an Encoder is quicker.
  Tokens Encode(absl::string_view text, Specials specials) const;
  // Puts the file's template around those, such as "[CLS]" and "[SEP]", or a first token. Unless
  // `longest` is 0, it first cuts the texts to fit, in the way that the file says.
  Framed Frame(TokenSpan first, std::optional<TokenSpan> second = std::nullopt,
               int64_t longest = 0) const;
  // For a text that is to be continued: the tokens after what the template puts before a text.
  Tokens Started(TokenSpan tokens) const;
  // Without the special tokens.
  std::string Decode(TokenSpan tokens) const;

  int64_t size() const;  // One more than its highest token.
  std::optional<Token> Find(absl::string_view spelling) const;
  absl::string_view SpellingOf(Token token) const;  // "" for one that it lacks.
  bool IsSpecial(Token token) const;
  int64_t longest() const;               // Where the file cuts texts, or 0.
  std::optional<Token> padding() const;  // As the file says, or else by the usual spellings.

  const Parts& parts() const { return *parts_; }

 private:
  std::unique_ptr<const Parts> parts_;
};

// Remembers the tokens of the words that it has met. For one thread; the tokenizer must outlive it.
class Encoder {
 public:
  explicit Encoder(const Tokenizer& tokenizer);
  ~Encoder();

  // Both give the text's own tokens, with no template around them.
  Tokens Encode(absl::string_view text, Specials specials);
  // `starts` gets the place of each piece's first token. A token that spans two pieces counts for
  // the later.
  Tokens Encode(absl::Span<const Piece> pieces, std::vector<size_t>* starts = nullptr);

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

// Gives the text of tokens as they come. For one thread; the tokenizer must outlive it.
class Decoder {
 public:
  // The text goes on from that of `earlier`, such as a prompt, so its first space is kept.
  explicit Decoder(const Tokenizer& tokenizer, TokenSpan earlier = {});
  ~Decoder();

  // Whole UTF-8 characters only: the start of one is held back. A special token has no text, nor
  // has one that the tokenizer lacks.
  std::string Next(Token token);
  // What was held back, with U+FFFD for a character that never ended.
  std::string Finish();

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

}  // namespace flatgrad::text
