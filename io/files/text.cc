#include "io/files/text.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/about.h"

namespace flatgrad {

namespace {

bool IsAscii(absl::string_view bytes) {
  uint64_t seen = 0;
  for (uint64_t word = 0; bytes.size() >= sizeof word; bytes.remove_prefix(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    seen |= word;
  }
  return (seen & 0x8080'8080'8080'8080) == 0 && std::ranges::all_of(bytes, absl::ascii_isascii);
}

// The line on which a sound text ends.
int64_t LastLine(const InputFile& text, const std::string& encoding) {
  int64_t feeds = 0;
  int64_t returns = 0;  // Excel for the Mac ends its lines with these alone.
  DecodeText(text, encoding, "", [&](absl::string_view piece) {
    feeds += std::ranges::count(piece, '\n');
    returns += std::ranges::count(piece, '\r');
    return true;
  });
  return 1 + (feeds > 0 ? feeds : returns);
}

}  // namespace

bool IsUtf16(absl::string_view bytes) {
  return absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF");
}

bool IsUtf8(absl::string_view bytes) {
  return IsAscii(bytes) || Guarded([&] { LastLine(SharedBytes{bytes}, "UTF-8"); }).ok();
}

bool LooksLikeJson(absl::string_view bytes) {
  if (IsUtf16(bytes)) return true;
  // A binary format may start with an offset or a size that reads as a brace.
  if (absl::StrContains(bytes.substr(0, 8), '\0')) return false;
  bytes = absl::StripLeadingAsciiWhitespace(absl::StripPrefix(bytes, "\xEF\xBB\xBF"));
  return absl::StartsWith(bytes, "{") || absl::StartsWith(bytes, "//") ||
         absl::StartsWith(bytes, "/*");
}

void DecodeText(const InputFile& file, std::string encoding, absl::string_view advice,
                absl::FunctionRef<bool(absl::string_view)> take) {
  if (encoding.empty()) encoding = IsUtf16(file.Head().view) ? "UTF-16" : "UTF-8";
  iconv_t decoder = iconv_open("UTF-8", encoding.c_str());
  Require(reinterpret_cast<intptr_t>(decoder) != -1, "no encoding is named ", Quoted(encoding),
          ". `iconv -l` lists them.");
  const absl::Cleanup closer = [decoder] { iconv_close(decoder); };
  constexpr size_t kPieceBytes = size_t{1} << 16;
  std::string buffer;
  for (size_t done = 0; done < file.size();) {
    const SharedBytes bytes = file.Part(done, kPieceBytes).Read();
    if (encoding == "UTF-8" && IsAscii(bytes.view)) {
      done += bytes.view.size();
      if (!take(bytes.view)) return;
      continue;
    }
    buffer.resize(4 * kPieceBytes);
    char* in = const_cast<char*>(bytes.view.data());
    size_t left = bytes.view.size();
    char* out = buffer.data();
    size_t room = buffer.size();
    // A character that the piece's end cuts starts the next piece.
    const bool fits = iconv(decoder, &in, &left, &out, &room) != SIZE_MAX || errno == E2BIG ||
                      (errno == EINVAL && done + kPieceBytes < file.size());
    absl::string_view piece(buffer.data(), buffer.size() - room);
    if (done == 0) absl::ConsumePrefix(&piece, "\xEF\xBB\xBF");
    done += bytes.view.size() - left;
    if (!fits)
      Refuse("line ", LastLine(file.Part(0, done), encoding), " is not ", encoding, ". ", advice);
    if (!take(piece)) return;
  }
}

std::string ReadText(const InputFile& file, std::string encoding, absl::string_view advice,
                     size_t enough_bytes) {
  std::string text;
  text.reserve(std::min(file.size(), enough_bytes));
  DecodeText(file, std::move(encoding), advice, [&](absl::string_view piece) {
    absl::StrAppend(&text, piece);
    return text.size() <= enough_bytes;
  });
  return text;
}

void SaveText(absl::string_view text, const std::string& path, Privacy privacy) {
  About(path, [&] { WriteFile(path, {privacy}, [&](ByteSink sink) { sink(text); }); });
}

}  // namespace flatgrad
