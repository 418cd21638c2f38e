#include "flatgrad/graph/formats/text.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "flatgrad/graph/about.h"

namespace flatgrad {

bool IsUtf16(absl::string_view bytes) {
  return absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF");
}

void DecodeText(const SharedBytes& bytes, std::string encoding, absl::string_view advice,
                absl::FunctionRef<bool(absl::string_view)> take) {
  if (encoding.empty()) encoding = IsUtf16(bytes.view) ? "UTF-16" : "UTF-8";
  iconv_t decoder = iconv_open("UTF-8", encoding.c_str());
  Require(reinterpret_cast<intptr_t>(decoder) != -1, "no encoding is named ", Quoted(encoding),
          ". `iconv -l` lists them.");
  const absl::Cleanup closer = [decoder] { iconv_close(decoder); };
  std::string buffer(size_t{1} << 16, '\0');
  char* in = const_cast<char*>(bytes.view.data());
  int64_t line = 1;
  for (size_t left = bytes.view.size(); left > 0;) {
    const size_t begin = bytes.view.size() - left;
    char* out = buffer.data();
    size_t room = buffer.size();
    const bool fits = iconv(decoder, &in, &left, &out, &room) != SIZE_MAX || errno == E2BIG;
    ReleasePages(bytes.Part(begin, bytes.view.size() - left - begin));
    absl::string_view piece(buffer.data(), buffer.size() - room);
    if (begin == 0) absl::ConsumePrefix(&piece, "\xEF\xBB\xBF");
    line += std::ranges::count(piece, '\n');
    Require(fits, "line ", line, " is not ", encoding, ". ", advice);
    if (!take(piece)) return;
  }
}

void SaveText(absl::string_view text, const std::string& path) {
  About(path, [&] { WriteFileAtomically(path, [&](ByteSink sink) { sink(text); }); });
}

}  // namespace flatgrad
