#include "io/data/text/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

namespace flatgrad::text {
namespace {

// Its size, or a negative number if `bytes` do not start with a whole character.
int64_t ReadCharacter(absl::string_view bytes, int32_t& character) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(bytes.data()),
                          std::ssize(bytes), &character);
}

// How many of the first bytes, which are no whole character, could be the start of one.
size_t UnfinishedSize(absl::string_view bytes) {
  for (size_t size = std::min(bytes.size(), CharacterSize(bytes[0]) - 1); size > 0; --size) {
    for (const char filler : {'\x80', '\xBF'}) {
      std::string finished(bytes.substr(0, size));
      finished.resize(CharacterSize(bytes[0]), filler);
      if (SoundSize(finished) == finished.size()) return size;
    }
  }
  return 0;
}

int CombiningClass(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc's own ordering of marks takes quadratic time.
void AppendNormalRun(absl::string_view text, int options, std::vector<int32_t>& characters,
                     std::string& to) {
  characters.clear();
  while (!text.empty()) {
    int32_t parts[32];  // The longest decomposition has 18.
    const auto count = utf8proc_decompose_char(TakeCharacter(text), parts, std::size(parts),
                                               static_cast<utf8proc_option_t>(options), nullptr);
    characters.insert(characters.end(), parts, parts + std::clamp<int64_t>(count, 0, 32));
  }
  for (auto at = characters.begin(); at != characters.end();) {
    const auto end = std::find_if_not(at, characters.end(), CombiningClass);
    if (end - at > 1) std::ranges::stable_sort(at, end, {}, CombiningClass);
    at = end == at ? end + 1 : end;
  }
  characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters),
                                             static_cast<utf8proc_option_t>(options)));
  for (const int32_t character : characters) AppendCharacter(character, to);
}

// Visible bytes stand for themselves, and the others take the characters from 256 on.
constexpr auto kCharacterOfByte = [] {
  std::array<int16_t, 256> characters{};
  int16_t next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool is_visible = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    characters[byte] = is_visible ? byte : next++;
  }
  return characters;
}();

constexpr auto kByteOfCharacter = [] {
  std::array<int16_t, 324> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kCharacterOfByte[byte]] = byte;
  return bytes;
}();

}  // namespace

int32_t TakeCharacter(absl::string_view& text) {
  int32_t character = static_cast<uint8_t>(text[0]);
  text.remove_prefix(IsAscii(text[0]) ? 1 : ReadCharacter(text, character));
  return character;
}

absl::string_view TakeGrapheme(absl::string_view& text) {
  const absl::string_view all = text;
  int32_t state = 0;
  for (int32_t last = TakeCharacter(text); !text.empty();) {
    absl::string_view rest = text;
    const int32_t next = TakeCharacter(rest);
    if (utf8proc_grapheme_break_stateful(last, next, &state)) break;
    text = rest;
    last = next;
  }
  return all.substr(0, all.size() - text.size());
}

absl::string_view LastCharacter(absl::string_view text) {
  size_t begin = text.empty() ? 0 : text.size() - 1;
  while (begin > 0 && IsContinuation(text[begin])) --begin;
  return text.substr(begin);
}

void AppendCharacter(int32_t character, std::string& text) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  char bytes[4];
  text.append(bytes, utf8proc_encode_char(character, reinterpret_cast<utf8proc_uint8_t*>(bytes)));
}

bool IsWhiteSpace(int32_t character) {
  if (character < 0xA0) {
    return character == ' ' || (character >= '\t' && character <= '\r') || character == 0x85;
  }
  const utf8proc_category_t category = utf8proc_category(character);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

absl::string_view WithoutLeadingSpace(absl::string_view text) {
  for (absl::string_view rest = text; !rest.empty() && IsWhiteSpace(TakeCharacter(rest));) {
    text = rest;
  }
  return text;
}

absl::string_view WithoutTrailingSpace(absl::string_view text) {
  while (!text.empty() && WithoutLeadingSpace(LastCharacter(text)).empty()) {
    text.remove_suffix(LastCharacter(text).size());
  }
  return text;
}

void AppendNormalForm(absl::string_view text, bool is_compatible, bool composes, std::string& to) {
  const int options = UTF8PROC_STABLE | (is_compatible ? UTF8PROC_COMPAT : 0) |
                      (composes ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE);
  std::vector<int32_t> characters;
  while (true) {
    // ASCII is in every form already, but the last of a run may take the marks after it.
    const size_t ascii = std::ranges::find_if_not(text, IsAscii) - text.begin();
    if (ascii == text.size()) break;
    const size_t begin = ascii > 0 ? ascii - 1 : 0;
    const size_t end = std::find_if(text.begin() + ascii, text.end(), IsAscii) - text.begin();
    to.append(text.data(), begin);
    AppendNormalRun(text.substr(begin, end - begin), options, characters, to);
    text.remove_prefix(end);
  }
  to.append(text.data(), text.size());
}

size_t SoundSize(absl::string_view bytes) {
  size_t size = 0;
  for (int32_t character = 0; size < bytes.size();) {
    const int64_t step = IsAscii(bytes[size]) ? 1 : ReadCharacter(bytes.substr(size), character);
    if (step < 0) break;
    size += step;
  }
  return size;
}

void MoveCharacters(std::string& bytes, bool end, std::string& text) {
  absl::string_view rest = bytes;
  while (true) {
    const size_t sound = SoundSize(rest);
    text.append(rest.data(), sound);
    rest.remove_prefix(sound);
    if (rest.empty()) break;
    const size_t unfinished = UnfinishedSize(rest);
    if (unfinished == rest.size() && !end) break;
    text += kReplacement;
    rest.remove_prefix(std::max<size_t>(unfinished, 1));
  }
  bytes.erase(0, bytes.size() - rest.size());
}

void AppendBytesAsCharacters(absl::string_view bytes, std::string& text) {
  for (const char byte : bytes) {
    const int character = kCharacterOfByte[static_cast<uint8_t>(byte)];
    if (character >= 0x80) text.push_back(static_cast<char>(0xC0 | character >> 6));
    text.push_back(static_cast<char>(character < 0x80 ? character : 0x80 | (character & 0x3F)));
  }
}

void AppendCharactersAsBytes(absl::string_view text, std::string& bytes) {
  const size_t before = bytes.size();
  for (absl::string_view rest = text; !rest.empty();) {
    const int32_t character = TakeCharacter(rest);
    if (character >= std::ssize(kByteOfCharacter) || kByteOfCharacter[character] < 0) {
      bytes.replace(before, std::string::npos, text.data(), text.size());
      return;
    }
    bytes.push_back(static_cast<char>(kByteOfCharacter[character]));
  }
}

}  // namespace flatgrad::text
