// How text is read, where the file and the model do not tell. See docs/text.md.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace flatgrad {

struct TextOptions {
  std::string tokenizer;                 // A tokenizer.json, or its folder.
  std::vector<std::string> columns;      // That of the texts, or the two of a pair.
  int64_t max_length = 0;                // In tokens; 0 for the tokenizer's or the model's.
  std::vector<std::string> chat_format;  // See io/data/text/chat.h.
  bool is_plain = false;                 // No special token that is spelt out counts as one.
};

}  // namespace flatgrad
