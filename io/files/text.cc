#include "io/files/text.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/about.h"
#include "io/files/output_file.h"

namespace flatgrad {

bool IsUtf16(absl::string_view bytes) {
  return absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF");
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
  std::string buffer(4 * kPieceBytes, '\0');
  int64_t feeds = 0;
  int64_t returns = 0;  // Excel for the Mac ends its lines with these alone.
  for (size_t done = 0; done < file.size();) {
    const SharedBytes bytes = file.Part(done, kPieceBytes).Read();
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
    feeds += std::ranges::count(piece, '\n');
    if (feeds == 0) returns += std::ranges::count(piece, '\r');
    Require(fits, "line ", 1 + (feeds > 0 ? feeds : returns), " is not ", encoding, ". ", advice);
    if (!take(piece)) return;
  }
}

void SaveText(absl::string_view text, const std::string& path) {
  About(path, [&] { WriteFile(path, {}, [&](ByteSink sink) { sink(text); }); });
}

}  // namespace flatgrad
