// Lays out a chat's messages between a model's control tokens. What a message says stays text.
// Internal; a bad format is refused (refusal.h).
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/text_input.h"
#include "io/data/text/tokenizer.h"

namespace flatgrad::text {

struct Message {
  std::string role;  // "system", "user", "assistant" or "tool", or one that the format names.
  std::string content;
  bool is_learnt = true;  // If it is the assistant's.
};

struct Chat {
  Tokens tokens;
  std::vector<bool> is_reply;  // For each: whether it is the assistant's, or ends its turn.
};

class ChatFormat {
 public:
  // Each of `texts` is the name of a usual format, or a turn: "[ROLE=]BEFORE{content}AFTER", which
  // may hold "{role}" and "\n". With none, it is the format that the model was trained on here, or
  // else the usual one whose control tokens the tokenizer and the model's own template have.
  ChatFormat(absl::Span<const std::string> texts, const TextInput& model,
             const Tokenizer& tokenizer);

  const std::vector<std::string>& texts() const { return texts_; }  // Those that it follows.
  // For the user, if the format is a guess; else "".
  const std::string& warning() const { return warning_; }
  // The special token that ends the assistant's turn, if there is one.
  std::optional<Token> stop_token() const { return stop_token_; }

  // It starts with the tokenizer's first token, if that has one. If it `prompts`, it ends with the
  // start of the assistant's next turn.
  Chat Encode(absl::Span<const Message> messages, bool prompts, Encoder& encoder) const;

 private:
  void Read(const std::string& text);
  // The text before and after a message.
  std::pair<std::string, std::string> TurnOf(const std::string& role) const;

  const Tokenizer& tokenizer_;
  std::vector<std::string> texts_;
  std::string warning_;
  std::map<std::string, std::string> turns_;  // By role, where "" is for the usual ones.
  bool trims_ = false;                        // A message loses the white space around it.
  std::optional<Token> stop_token_;
};

}  // namespace flatgrad::text
