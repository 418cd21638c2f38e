// Characters in UTF-8, through utf8proc. Internal. Text must be sound, unless a call says
// otherwise.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"

namespace flatgrad::text {

// What Unicode makes words of, as the inside of a pattern's brackets. The fixed steps of a
// tokenizer go by this, where \w in a file's own pattern has Oniguruma's meaning.
inline constexpr char kWordCharacters[] = R"(\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d})";
inline constexpr char kReplacement[] = "\xEF\xBF\xBD";  // U+FFFD.

inline bool IsAscii(char byte) { return (byte & 0x80) == 0; }
inline bool IsContinuation(char byte) { return (byte & 0xC0) == 0x80; }

// In bytes, by its first.
inline size_t CharacterSize(char first) {
  const auto byte = static_cast<uint8_t>(first);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

// Both remove it from `text`.
int32_t TakeCharacter(absl::string_view& text);
absl::string_view TakeGrapheme(absl::string_view& text);

absl::string_view LastCharacter(absl::string_view text);  // Empty if the text is.
void AppendCharacter(int32_t character, std::string& text);

bool IsWhiteSpace(int32_t character);
absl::string_view WithoutLeadingSpace(absl::string_view text);
absl::string_view WithoutTrailingSpace(absl::string_view text);

// Appends `text` in one of the four normal forms.
void AppendNormalForm(absl::string_view text, bool is_compatible, bool composes, std::string& to);

// How many of any bytes are whole characters, from the start.
size_t SoundSize(absl::string_view bytes);
// Moves whole characters from the start of any `bytes` to `text`, with U+FFFD for bytes that can be
// no part of one. The start of a character stays, unless it is the `end`.
void MoveCharacters(std::string& bytes, bool end, std::string& text);

// Byte-level tokenizers spell each byte as one visible character.
void AppendBytesAsCharacters(absl::string_view bytes, std::string& text);
// The reverse. A text that has any other character is appended as it is.
void AppendCharactersAsBytes(absl::string_view text, std::string& bytes);

}  // namespace flatgrad::text
