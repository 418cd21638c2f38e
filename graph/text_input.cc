#include "graph/text_input.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "base/wording.h"

namespace flatgrad {

Tensor AlongPositionAxes(const TextInput& text, const Tensor& positions) {
  if (text.position_axes <= 0) return positions;
  Tensor all = Tensor::Uninitialized(
      {positions.dtype(), {text.position_axes, positions.shape()[0], positions.shape()[1]}});
  for (int64_t axis = 0; axis < text.position_axes; ++axis) {
    std::copy_n(positions.data(), positions.bytes(), all.mutable_data() + axis * positions.bytes());
  }
  return all;
}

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
