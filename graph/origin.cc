#include "graph/origin.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "base/refusal.h"

namespace flatgrad {
namespace {

std::string Shortened(absl::string_view text) {
  if (text.size() <= kMaxOriginBytes) return std::string(text);
  const auto is_inside_letter = [&](size_t at) { return (text[at] & 0xC0) == 0x80; };
  size_t head = kMaxOriginBytes / 2 - 2;
  size_t tail = text.size() - head;
  while (head > 0 && is_inside_letter(head)) --head;
  while (tail < text.size() && is_inside_letter(tail)) ++tail;
  return absl::StrCat(text.substr(0, head), "...", text.substr(tail));
}

}  // namespace

std::shared_ptr<const Origin> MakeOrigin(absl::string_view module, absl::string_view source,
                                         absl::string_view code,
                                         const std::shared_ptr<const Origin>& previous) {
  if (module.empty() && source.empty() && code.empty()) return nullptr;
  Origin origin{Shortened(module), Shortened(source), Shortened(code)};
  return previous && *previous == origin ? previous : std::make_shared<Origin>(std::move(origin));
}

std::string SourceToSave(const Origin& origin) {
  const std::string& source = origin.source;
  // As in "/home", "\\server" and "C:\Users".
  const size_t first = source.find_first_of("/\\");
  const bool is_absolute = first == 0 || (first == 2 && source[1] == ':');
  return is_absolute ? source.substr(source.find_last_of("/\\") + 1) : source;
}

std::string InWords(const Origin& origin) {
  return absl::StrCat(origin.module.empty() ? "" : " in " + Quoted(origin.module),
                      origin.source.empty() ? "" : " at ", Harmless(origin.source));
}

std::string Harmless(absl::string_view text) {
  return absl::StrReplaceAll(absl::Utf8SafeCHexEscape(text),
                             {{"\\\\", "\\"}, {"\\\"", "\""}, {"\\'", "'"}});
}

}  // namespace flatgrad
