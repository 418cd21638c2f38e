#include "api/cpp/messages.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/refusal.h"

namespace flatgrad::api {
namespace {

constexpr size_t kNowhere = absl::string_view::npos;

// The name of the flag that `text` starts with, or nothing.
absl::string_view FlagAt(absl::string_view text) {
  if (!absl::ConsumePrefix(&text, "--") || text.empty() || !absl::ascii_islower(text[0])) return "";
  const absl::string_view name =
      text.substr(0, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-"));
  text.remove_prefix(name.size());
  // A path leads to a colon with a folder or an extension on the way, and no end of a sentence.
  const absl::string_view clause = text.substr(0, text.find(": "));
  const bool in_path = clause.size() < text.size() && !absl::StrContains(clause, ". ") &&
                       clause.find_first_of("./") != kNowhere;
  const absl::string_view after = absl::StripPrefix(text, ".");
  const bool ends_word = after.empty() || absl::StrContains(" ,;:)\n", after[0]);
  return ends_word && !in_path ? name : "";
}

std::string OptionFor(absl::string_view flag) {
  // Not every call that needs a loss can attach one.
  if (flag == "attach") return "the call with_loss, or training's option \"attach\"";
  const bool negated = absl::ConsumePrefix(&flag, "no-");
  return absl::StrCat("option \"", absl::StrReplaceAll(flag, {{"-", "_"}}), "\"",
                      negated ? " set to false" : "");
}

// The length of the quotation that `text` starts with, or 1 if there is none.
size_t QuotationAt(absl::string_view text) {
  if (text[0] != '"' && text[0] != '`') return 1;
  for (size_t at = 1; at < text.size(); at += text[at] == '\\' ? 2 : 1) {
    if (text[at] == text[0]) return at + 1;
  }
  return 1;
}

}  // namespace

std::string InOptionWords(absl::string_view message) {
  std::string worded;
  while (!message.empty()) {
    const bool starts_word = worded.empty() || worded.back() == ' ' || worded.back() == '(';
    const absl::string_view flag = starts_word ? FlagAt(message) : "";
    const size_t length = flag.empty() ? QuotationAt(message) : flag.size() + 2;
    absl::StrAppend(&worded, flag.empty() ? message.substr(0, length) : OptionFor(flag));
    message.remove_prefix(length);
  }
  return worded;
}

std::vector<std::string> InOptionWords(absl::Span<const std::string> messages) {
  std::vector<std::string> worded;
  for (const std::string& message : messages) worded.push_back(InOptionWords(message));
  return worded;
}

std::string OnOneLine(const std::string& text) {
  return std::ranges::any_of(text, absl::ascii_iscntrl) ? Quoted(text) : text;
}

void WarningLog::Add(absl::Span<const std::string> warnings) {
  constexpr size_t kMostWaiting = 100;  // A caller may never take any.
  for (const std::string& warning : warnings) {
    const std::lock_guard lock(mutex_);
    if (waiting_.size() < kMostWaiting && std::ranges::count(waiting_, warning) == 0) {
      GuardedStatus([&] { waiting_.push_back(warning); }).IgnoreError();
    }
  }
}

std::vector<std::string> WarningLog::Take() {
  const std::lock_guard lock(mutex_);
  return InOptionWords(std::exchange(waiting_, {}));
}

}  // namespace flatgrad::api
