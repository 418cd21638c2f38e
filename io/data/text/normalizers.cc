// The steps that rewrite a text before it is split into words.
#include <utf8proc.h>

#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "base/refusal.h"
#include "io/data/text/parts.h"
#include "io/data/text/ranges.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

// One that handles each character on its own.
template <void (*kAppend)(int32_t, std::string&)>
void ForEachCharacter(absl::string_view text, std::string& to) {
  while (!text.empty()) kAppend(TakeCharacter(text), to);
}

void AppendLowercase(int32_t character, std::string& to) {
  if (character < 0x80) return to.push_back(absl::ascii_tolower(character));
  AppendCharacter(utf8proc_tolower(character), to);
  if (character == 0x130) AppendCharacter(0x307, to);  // The Turkish capital keeps its dot.
}

void AppendUnlessMark(int32_t character, std::string& to) {
  const auto category = character < 0x80 ? UTF8PROC_CATEGORY_LL : utf8proc_category(character);
  if (category < UTF8PROC_CATEGORY_MN || category > UTF8PROC_CATEGORY_ME) {
    AppendCharacter(character, to);
  }
}

void AppendUnlessAccent(int32_t character, std::string& to) {
  if (character < 0x80 || !IsAmong(character, kAccents)) {
    AppendCharacter(character, to);
  }
}

void AppendCleaned(int32_t character, std::string& to) {
  if (character >= ' ' && character <= '~') return to.push_back(static_cast<char>(character));
  const bool ends_a_field = character == '\t' || character == '\n' || character == '\r';
  const utf8proc_category_t category = utf8proc_category(character);
  const bool is_control = category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CO ||
                          IsAmong(character, kFormatCharacters);
  if (!ends_a_field && (is_control || character == 0xFFFD)) return;
  AppendCharacter(IsWhiteSpace(character) ? ' ' : character, to);
}

// Each ideograph is a word to BERT.
void AppendSpacedIfChinese(int32_t character, std::string& to) {
  const bool is_chinese = character >= 0x3400 && IsAmong(character, {{0x3400, 0x4DBF},
                                                                     {0x4E00, 0x9FFF},
                                                                     {0xF900, 0xFAFF},
                                                                     {0x20000, 0x2A6DF},
                                                                     {0x2A700, 0x2B81F},
                                                                     {0x2B920, 0x2CEAF},
                                                                     {0x2F800, 0x2FA1F}});
  if (is_chinese) to.push_back(' ');
  AppendCharacter(character, to);
  if (is_chinese) to.push_back(' ');
}

// As SentencePiece cleans text for translation.
void AppendForTranslation(int32_t character, std::string& to) {
  if (IsAmong(character, {{1, 8}, {11, 11}, {14, 31}, {0x7F, 0x7F}, {0x8F, 0x8F}, {0x9F, 0x9F}})) {
    return;
  }
  const bool is_space = IsAmong(character, {{9, 13},
                                            {0x1680, 0x1680},
                                            {0x200B, 0x200F},
                                            {0x2028, 0x2029},
                                            {0x2581, 0x2581},
                                            {0xFEFF, 0xFEFF},
                                            {0xFFFD, 0xFFFD}});
  AppendCharacter(is_space ? ' ' : character, to);
}

Normalizer NormalForm(bool is_compatible, bool composes) {
  return [=](absl::string_view text, std::string& to) {
    AppendNormalForm(text, is_compatible, composes, to);
  };
}

// SentencePiece's table of replacements: the size of a double-array trie, the trie, and the
// replacements that its leaves point at, each ending in a zero.
class CharacterMap {
 public:
  explicit CharacterMap(const std::string& base64) {
    std::string bytes;
    uint32_t size = 0;
    const bool has_size = absl::Base64Unescape(base64, &bytes) && bytes.size() >= sizeof size;
    if (has_size) std::memcpy(&size, bytes.data(), sizeof size);
    Require(size >= sizeof size && size <= bytes.size() - sizeof size, kDamaged);
    units_.resize(size / sizeof size);
    std::memcpy(units_.data(), bytes.data() + sizeof size, units_.size() * sizeof size);
    replacements_ = bytes.substr(sizeof size + size);
    Require(SoundSize(replacements_) == replacements_.size(), kDamaged);
  }

  // Hugging Face replaces a short grapheme whole if any start of it is in the table.
  void operator()(absl::string_view text, std::string& to) const {
    const size_t most = MostBytesFrom(text);
    while (!text.empty() && to.size() <= most) {
      absl::string_view grapheme = text.substr(0, 1);
      if (IsAscii(text[0]) && text[0] != '\r' && (text.size() == 1 || IsAscii(text[1]))) {
        text.remove_prefix(1);
      } else {
        grapheme = TakeGrapheme(text);
        if (grapheme.size() < 6 && AppendReplacement(grapheme, to)) continue;
      }
      while (!grapheme.empty() && to.size() <= most) {
        const absl::string_view character = grapheme.substr(0, CharacterSize(grapheme[0]));
        if (!AppendReplacement(character, to)) to.append(character.data(), character.size());
        grapheme.remove_prefix(character.size());
      }
    }
  }

 private:
  static constexpr char kDamaged[] = "its \"precompiled_charsmap\" is damaged.";

  static uint32_t OffsetOf(uint32_t unit) { return (unit >> 10) << ((unit & 0x200) >> 6); }

  // Of the shortest start of `key` that has one.
  bool AppendReplacement(absl::string_view key, std::string& to) const {
    uint32_t place = OffsetOf(units_[0]);
    for (const char next : key) {
      const auto byte = static_cast<uint8_t>(next);
      place ^= byte;
      if (byte == 0 || place >= units_.size() || (units_[place] & 0x8000'00FF) != byte) break;
      const bool has_leaf = (units_[place] & 0x100) != 0;
      place ^= OffsetOf(units_[place]);
      if (!has_leaf) continue;
      const size_t begin = place < units_.size() ? units_[place] & 0x7FFF'FFFF : SIZE_MAX;
      Require(begin < replacements_.size() && !IsContinuation(replacements_[begin]), kDamaged);
      to += replacements_.c_str() + begin;
      return true;
    }
    return false;
  }

  std::vector<uint32_t> units_;
  std::string replacements_;
};

void AddBertSteps(const Json& step, std::vector<Normalizer>& steps) {
  const bool lowers = SwitchIn(step, "lowercase", true);
  if (SwitchIn(step, "clean_text", true)) steps.emplace_back(ForEachCharacter<AppendCleaned>);
  if (SwitchIn(step, "handle_chinese_chars", true)) {
    steps.emplace_back(ForEachCharacter<AppendSpacedIfChinese>);
  }
  if (SwitchIn(step, "strip_accents", lowers)) {
    steps.push_back(NormalForm(/*is_compatible=*/false, /*composes=*/false));
    steps.emplace_back(ForEachCharacter<AppendUnlessAccent>);
  }
  if (lowers) steps.emplace_back(ForEachCharacter<AppendLowercase>);
}

// Null for an unknown type.
Normalizer NormalizerOf(const std::string& type, const Json& step) {
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return NormalForm(type[2] == 'K', type.back() == 'C');
  }
  if (type == "Lowercase") return ForEachCharacter<AppendLowercase>;
  if (type == "StripAccents") return ForEachCharacter<AppendUnlessMark>;
  if (type == "Nmt") return ForEachCharacter<AppendForTranslation>;
  if (type == "ByteLevel") return AppendBytesAsCharacters;
  if (type == "Precompiled") return CharacterMap(step.at("precompiled_charsmap"));
  if (type == "Strip") {
    return [left = SwitchIn(step, "strip_left", true), right = SwitchIn(step, "strip_right", true)](
               absl::string_view text, std::string& to) {
      if (left) text = WithoutLeadingSpace(text);
      absl::StrAppend(&to, right ? WithoutTrailingSpace(text) : text);
    };
  }
  if (type == "Prepend") {
    return [start = TextIn(step, "prepend")](absl::string_view text, std::string& to) {
      if (!text.empty()) absl::StrAppend(&to, start, text);
    };
  }
  if (type != "Replace") return nullptr;
  return [pattern = PatternIn(step), content = TextIn(step, "content")](absl::string_view text,
                                                                        std::string& to) {
    AppendReplaced(text, pattern, content, MostBytesFrom(text), to);
  };
}

void RequireAtMost(size_t most, const std::string& text) {
  if (text.size() > most) Refuse("the tokenizer makes the text longer than its limit of 32 times.");
}

}  // namespace

void AppendReplaced(absl::string_view text, const Pattern& pattern, absl::string_view content,
                    size_t most, std::string& to) {
  pattern.Cut(text, [&](absl::string_view part, bool matches) {
    absl::StrAppend(&to, matches ? content : part);
    RequireAtMost(most, to);
  });
}

std::vector<Normalizer> NormalizersIn(const Json& root) {
  std::vector<Normalizer> steps;
  ForEachStep(root, "normalizer", "normalizers", [&](const std::string& type, const Json& step) {
    if (type == "BertNormalizer") {
      AddBertSteps(step, steps);
    } else if (type != "Precompiled" || !FieldOf(step, "precompiled_charsmap").is_null()) {
      return steps.emplace_back(NormalizerOf(type, step)) != nullptr;
    }
    return true;
  });
  return steps;
}

std::string Normalized(absl::Span<const Normalizer> normalizers, absl::string_view text) {
  std::string result(text);
  std::string next;
  for (const Normalizer& normalize : normalizers) {
    next.clear();
    next.reserve(result.size());
    normalize(result, next);
    RequireAtMost(MostBytesFrom(text), next);
    result.swap(next);
  }
  return result;
}

}  // namespace flatgrad::text
