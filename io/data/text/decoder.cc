// The steps that turn tokens back into text, one token at a time.
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"
#include "io/data/text/parts.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

using Give = DecodingStep::Give;

void GiveCharacters(DecodingState& state, bool end, Give give) {
  std::string text;
  MoveCharacters(state.held, end, text);
  if (!text.empty()) give(text);
}

DecodingStep ByteLevel() {
  return {[](absl::string_view token, DecodingState& state, Give give) {
            AppendCharactersAsBytes(token, state.held);
            GiveCharacters(state, /*end=*/false, give);
          },
          [](DecodingState& state, Give give) { GiveCharacters(state, /*end=*/true, give); }};
}

// Tokens such as "<0x0A>" stand for bytes.
DecodingStep ByteFallback() {
  const auto finish = [](DecodingState& state, Give give) {
    for (; !state.held.empty(); state.held.pop_back()) give(kReplacement);
  };
  return {[finish](absl::string_view token, DecodingState& state, Give give) {
            absl::string_view digits = token;
            if (token.size() == 6 && absl::ConsumePrefix(&digits, "<0x") &&
                absl::ConsumeSuffix(&digits, ">") &&
                std::ranges::all_of(digits, absl::ascii_isxdigit)) {
              state.held += absl::HexStringToBytes(digits);
              return GiveCharacters(state, /*end=*/false, give);
            }
            finish(state, give);
            give(token);
          },
          finish};
}

// Puts a space before each token but the first, unless it has `prefix`.
DecodingStep Words(const std::optional<std::string>& prefix, bool tidies) {
  return {[=](absl::string_view token, DecodingState& state, Give give) {
    const bool joins = state.seen++ == 0 || (prefix && absl::ConsumePrefix(&token, *prefix));
    std::string text = absl::StrCat(joins ? "" : " ", token);
    constexpr std::pair<const char*, const char*> kTidier[] = {
        {" .", "."},   {" ?", "?"},     {" !", "!"},    {" ,", ","},
        {" ' ", "'"},  {" n't", "n't"}, {" 'm", "'m"},  {" do not", " don't"},
        {" 's", "'s"}, {" 've", "'ve"}, {" 're", "'re"}};
    for (const auto& [loose, tidy] : kTidier) {
      if (tidies) text = absl::StrReplaceAll(text, {{loose, tidy}});
    }
    give(text);
  }};
}

DecodingStep Metaspace(const Json& step) {
  return {[mark = TextIn(step, "replacement"), prepends = PrependScheme(step) != "never"](
              absl::string_view token, DecodingState& state, Give give) {
    give(absl::StrReplaceAll(token, {{mark, state.seen++ == 0 && prepends ? "" : " "}}));
  }};
}

// The last token's suffix is no space, so each space waits for the next token.
DecodingStep Suffixes(const std::string& suffix) {
  return {[=](absl::string_view token, DecodingState& state, Give give) {
    const bool ends_a_word = !suffix.empty() && absl::ConsumeSuffix(&token, suffix);
    give(std::exchange(state.held, ends_a_word ? " " : "") +
         absl::StrReplaceAll(token, {{suffix, " "}}));
  }};
}

// From each token or, once they are fused, from the whole text.
DecodingStep Strip(const Json& step, bool is_fused) {
  const int64_t at_end = NumberIn(step, "stop", 0);
  if (is_fused && at_end > 0) return {};
  return {[=, content = TextIn(step, "content"), at_start = NumberIn(step, "start", 0)](
              absl::string_view token, DecodingState& state, Give give) {
    if (!is_fused) state.seen = 0;
    while (state.seen < at_start && !content.empty() && absl::ConsumePrefix(&token, content))
      ++state.seen;
    if (!token.empty()) state.seen = at_start;
    for (int64_t left = content.empty() ? 0 : at_end;
         left > 0 && absl::ConsumeSuffix(&token, content);)
      --left;
    give(token);
  }};
}

DecodingStep Replace(const Json& step, bool is_fused) {
  // A match of several characters could span two tokens.
  const std::string literal = TextIn(step.at("pattern"), "String");
  if (is_fused && (literal.empty() || literal.size() > CharacterSize(literal[0]))) return {};
  return {[pattern = PatternIn(step), content = TextIn(step, "content")](
              absl::string_view token, DecodingState& /*state*/, Give give) {
    std::string text;
    AppendReplaced(token, pattern, content, 32 * kMaxTokenBytes, text);
    give(text);
  }};
}

// It has no `take` if it is not supported.
DecodingStep StepOf(const std::string& type, const Json& step, bool is_fused) {
  if (type == "Strip") return Strip(step, is_fused);
  if (type == "Replace") return Replace(step, is_fused);
  if (is_fused) return {};
  if (type == "ByteLevel") return ByteLevel();
  if (type == "ByteFallback") return ByteFallback();
  if (type == "Metaspace") return Metaspace(step);
  if (type == "BPEDecoder") return Suffixes(TextIn(step, "suffix", "</w>"));
  if (type != "WordPiece") return {};
  return Words(TextIn(step, "prefix", "##"), SwitchIn(step, "cleanup", true));
}

}  // namespace

std::vector<DecodingStep> DecodingStepsIn(const Json& root) {
  if (FieldOf(root, "decoder").is_null()) return {Words(std::nullopt, /*tidies=*/false)};
  std::vector<DecodingStep> steps;
  bool is_fused = false;
  ForEachStep(root, "decoder", "decoders", [&](const std::string& type, const Json& step) {
    if (type != "Fuse" && !steps.emplace_back(StepOf(type, step, is_fused)).take) return false;
    is_fused |= type == "Fuse" || type == "ByteLevel";
    return true;
  });
  return steps;
}

class Decoder::Work {
 public:
  explicit Work(const Tokenizer::Parts& parts) : parts_(parts), states_(parts.decoding.size()) {
    OrRefuse(parts.undecodable);
  }

  std::string Next(Token token) {
    const Vocabulary& vocabulary = parts_.vocabulary;
    if (token >= 0 && token < std::ssize(vocabulary.spellings) && !vocabulary.is_special[token] &&
        !vocabulary.spellings[token].empty()) {
      Pass(vocabulary.spellings[token], 0);
    }
    return std::exchange(text_, "");
  }

  std::string Finish() {
    for (size_t step = 0; step < states_.size(); ++step) {
      const auto& finish = parts_.decoding[step].finish;
      if (finish) finish(states_[step], [&](absl::string_view text) { Pass(text, step + 1); });
    }
    return std::exchange(text_, "");
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): no deeper than there are steps.
  void Pass(absl::string_view text, size_t step) {
    if (step == states_.size()) return absl::StrAppend(&text_, text);
    parts_.decoding[step].take(text, states_[step],
                               [&](absl::string_view next) { Pass(next, step + 1); });
  }

  const Tokenizer::Parts& parts_;
  std::vector<DecodingState> states_;
  std::string text_;
};

Decoder::Decoder(const Tokenizer& tokenizer, TokenSpan earlier)
    : work_(std::make_unique<Work>(tokenizer.parts())) {
  for (const Token token : earlier) Next(token);
  if (!earlier.empty()) Finish();
}

Decoder::~Decoder() = default;

std::string Decoder::Next(Token token) { return work_->Next(token); }
std::string Decoder::Finish() { return work_->Finish(); }

}  // namespace flatgrad::text
