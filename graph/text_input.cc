#include "graph/text_input.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "base/wording.h"

namespace flatgrad {

std::vector<SignatureLine> Lines(const TextInput& text) {
  std::vector<SignatureLine> lines;
  const auto add = [&](const std::string& subject, std::string statement) {
    if (!subject.empty()) lines.push_back({subject, std::move(statement), text.basis});
  };
  const int64_t most = text.cut_at > 0 ? text.cut_at : text.longest;
  add(text.tokens,
      absl::StrCat(
          "tokens", text.columns.empty() ? "" : " of " + QuotedList(text.columns),
          most > 0 ? absl::StrCat(", at most ", most) : "",
          text.chat_format.empty() ? "" : ", in chats as " + QuotedList(text.chat_format)));
  add(text.mask, "1 for a token and 0 for padding");
  add(text.positions, absl::StrCat("the tokens' positions, from ", text.first_position));
  add(text.segments, "which text of a pair each token is from");
  if (!text.caches.empty()) {
    const Cache& first = text.caches[0];
    add(first.input, absl::StrCat("a cache of ", Quoted(first.output), ", at first ",
                                  ToString(first.empty), ", and one of ", text.caches.size()));
  }
  add(text.has_past, "whether the caches hold tokens");
  add(text.next_token,
      absl::StrCat("the logits of each next token", text.stop_tokens.empty() ? "" : ", ending at ",
                   absl::StrJoin(text.stop_tokens, " or ")));
  return lines;
}

}  // namespace flatgrad
