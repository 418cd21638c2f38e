#include "io/data/text/chat.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/refusal.h"
#include "base/wording.h"
#include "io/data/text/unicode.h"

namespace flatgrad::text {
namespace {

constexpr absl::string_view kContent = "{content}";
constexpr char kAssistant[] = "assistant";

struct UsualFormat {
  const char* name;
  const char* signs[2];  // Tokens that it has. None of the later ones has the first.
  const char* turns[2];  // Null for none.
  bool trims = false;
};

constexpr UsualFormat kUsualFormats[] = {
    {"phi4", {"<|im_sep|>", "<|im_end|>"}, {"<|im_start|>{role}<|im_sep|>{content}<|im_end|>"}},
    {"chatml", {"<|im_start|>", "<|im_end|>"}, {"<|im_start|>{role}\n{content}<|im_end|>\n"}},
    {"llama3",
     {"<|start_header_id|>", "<|eot_id|>"},
     {"<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>"},
     true},
    {"gemma",
     {"<start_of_turn>", "<end_of_turn>"},
     {"user=<start_of_turn>user\n{content}<end_of_turn>\n",
      "assistant=<start_of_turn>model\n{content}<end_of_turn>\n"},
     true},
    {"phi3", {"<|end|>", "<|assistant|>"}, {"<|{role}|>\n{content}<|end|>\n"}},
};

// What is not UTF-8 is left for the encoder to refuse.
std::string Trimmed(const std::string& text) {
  if (SoundSize(text) < text.size()) return text;
  return std::string(WithoutTrailingSpace(WithoutLeadingSpace(text)));
}

std::string Advice() {
  std::vector<std::string> names;
  for (const UsualFormat& format : kUsualFormats) names.emplace_back(format.name);
  return absl::StrCat("one of ", QuotedList(names),
                      ", or the text around a message, such as \"<|{role}|>\\n{content}</s>\\n\".");
}

}  // namespace

ChatFormat::ChatFormat(absl::Span<const std::string> texts, const TextInput& model,
                       const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), texts_(texts.begin(), texts.end()) {
  if (texts_.empty()) texts_ = model.chat_format;
  if (texts_.empty()) {
    const auto* usual = std::ranges::find_if(kUsualFormats, [&](const UsualFormat& each) {
      // Many a tokenizer has the tokens of a format that its model was never tuned on.
      return tokenizer.Find(each.signs[0]) && tokenizer.Find(each.signs[1]) &&
             (model.chat_template.empty() || absl::StrContains(model.chat_template, each.signs[0]));
    });
    Require(usual != std::end(kUsualFormats),
            "flatgrad does not run a model's chat template, and this model's control tokens "
            "are those of no usual format. Give --chat-format ",
            Advice());
    texts_ = {usual->name};
    warning_ = absl::StrCat(
        "flatgrad does not run a model's chat template. Messages are laid out as ",
        Quoted(usual->name),
        ", whose control tokens the tokenizer has, and get no system message but your own. "
        "--chat-format chooses.");
  }
  for (const std::string& text : texts_) Read(text);
  for (const Token token : tokenizer.Encode(TurnOf(kAssistant).second, Specials::kRecognised)) {
    if (!stop_token_ && tokenizer.IsSpecial(token)) stop_token_ = token;
  }
}

// NOLINTNEXTLINE(misc-no-recursion): a usual format's turns name no other.
void ChatFormat::Read(const std::string& text) {
  const auto* usual = std::ranges::find(kUsualFormats, text, &UsualFormat::name);
  if (usual != std::end(kUsualFormats)) {
    for (const char* sign : usual->signs) {
      Require(tokenizer_.Find(sign).has_value(), "the chat format ", Quoted(text),
              " needs the token ", Quoted(sign), ", which the tokenizer lacks.");
    }
    trims_ = usual->trims;
    for (const char* turn : usual->turns) {
      if (turn != nullptr) Read(turn);
    }
    return;
  }
  const size_t content = text.find(kContent.data());
  Require(content != std::string::npos && content == text.rfind(kContent.data()),
          "--chat-format is ", Quoted(text), ", but must be ", Advice());
  const size_t sign = std::ranges::find_if_not(text, absl::ascii_islower) - text.begin();
  const bool has_role = text[sign] == '=';
  turns_[has_role ? text.substr(0, sign) : ""] = absl::StrReplaceAll(
      text.substr(has_role ? sign + 1 : 0), {{"\\n", "\n"}, {"\\t", "\t"}, {"\\\\", "\\"}});
}

std::pair<std::string, std::string> ChatFormat::TurnOf(const std::string& role) const {
  // A role is the data's word too, so it must not bring a control token into the format's text.
  const bool is_word = !role.empty() && std::ranges::all_of(role, absl::ascii_islower);
  const bool is_usual = role == "system" || role == "user" || role == kAssistant || role == "tool";
  const auto found = turns_.find(turns_.contains(role) || !is_usual ? role : "");
  Require(is_word && found != turns_.end(), "the chat format has no turn for the role ",
          Quoted(role), ". Add one as --chat-format ROLE=BEFORE{content}AFTER.");
  const std::string turn = absl::StrReplaceAll(found->second, {{"{role}", role}});
  const size_t content = turn.find(kContent.data());
  return {turn.substr(0, content), turn.substr(content + kContent.size())};
}

Chat ChatFormat::Encode(absl::Span<const Message> messages, bool prompts, Encoder& encoder) const {
  std::vector<Piece> pieces;
  for (const Message& message : messages) {
    auto [before, after] = TurnOf(message.role);
    pieces.push_back({std::move(before), Specials::kRecognised});
    pieces.push_back({trims_ ? Trimmed(message.content) : message.content});
    pieces.push_back({std::move(after), Specials::kRecognised});
  }
  pieces.push_back({prompts ? TurnOf(kAssistant).first : "", Specials::kRecognised});
  std::vector<size_t> starts;
  Chat chat{encoder.Encode(pieces, &starts)};
  chat.is_reply.resize(chat.tokens.size());
  for (size_t index = 0; index < messages.size(); ++index) {
    if (messages[index].role != kAssistant || !messages[index].is_learnt) continue;
    // What follows the stop token is never generated.
    for (size_t at = starts[3 * index + 1]; at < starts[3 * index + 3]; ++at) {
      chat.is_reply[at] = true;
      if (chat.tokens[at] == stop_token_) break;
    }
  }
  const Tokens first = tokenizer_.Started({});
  if (TokenSpan(first) != TokenSpan(chat.tokens).subspan(0, first.size())) {
    chat.tokens.insert(chat.tokens.begin(), first.begin(), first.end());
    chat.is_reply.insert(chat.is_reply.begin(), first.size(), false);
  }
  return chat;
}

}  // namespace flatgrad::text
