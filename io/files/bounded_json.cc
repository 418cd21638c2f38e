#include "io/files/bounded_json.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "io/files/input_file.h"

namespace flatgrad {
namespace {

bool Opens(char mark) { return mark == '[' || mark == '{'; }
bool Closes(char mark) { return mark == ']' || mark == '}'; }

// The place after the byte at `at`, or after the string that starts there.
size_t After(absl::string_view text, size_t at) {
  if (text[at++] != '"') return at;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at + 1;
}

// Of such a word at the start; else 0.
size_t SizeOfNonFinite(absl::string_view text) {
  for (const absl::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (absl::StartsWith(text, word)) return word.size();
  }
  return 0;
}

}  // namespace

SharedBytes ReadJsonText(const std::string& path, size_t most_bytes) {
  const InputFile file = InputFile::Open(path);
  Require(file.size() <= most_bytes, "it is larger than the limit of ", most_bytes, " bytes.");
  return file.Read();
}

std::optional<std::string> PrepareJson(absl::string_view text) {
  std::string mended;
  size_t copied = 0;
  int64_t values = 0;
  int64_t depth = 0;
  for (size_t at = 0; at < text.size(); at = std::max(After(text, at), copied)) {
    const char mark = text[at];
    if ((mark == ',' || Opens(mark)) && ++values > kMaxJsonValues) {
      Refuse("its JSON has more than the limit of ", kMaxJsonValues, " values.");
    }
    if (Opens(mark) && ++depth > kMaxJsonDepth) {
      Refuse("its JSON nests deeper than the limit of ", kMaxJsonDepth, ".");
    }
    if (Closes(mark)) --depth;
    if (mark != 'N' && mark != 'I' && mark != '-') continue;
    if (const size_t size = SizeOfNonFinite(text.substr(at))) {
      absl::StrAppend(&mended, text.substr(copied, at - copied), "null");
      copied = at + size;
    }
  }
  if (copied == 0) return std::nullopt;
  absl::StrAppend(&mended, text.substr(copied));
  return mended;
}

std::optional<std::vector<absl::string_view>> ItemsOfJsonList(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (!absl::StartsWith(text, "[") || !absl::EndsWith(text, "]")) return std::nullopt;
  text = absl::StripAsciiWhitespace(text.substr(1, text.size() - 2));
  std::vector<absl::string_view> items;
  size_t begin = 0;
  int64_t depth = 0;
  for (size_t at = 0; at < text.size(); at = After(text, at)) {
    if (Opens(text[at])) ++depth;
    if (Closes(text[at]) && --depth < 0) return std::nullopt;
    if (text[at] != ',' || depth > 0) continue;
    items.push_back(text.substr(begin, at - begin));
    begin = at + 1;
  }
  if (!text.empty()) items.push_back(text.substr(begin));
  return items;
}

}  // namespace flatgrad
