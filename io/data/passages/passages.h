// Turns the rows of files into a model's tokens, on all threads. Internal; a bad row is refused
// (refusal.h), by its file and its number.
#pragma once

#include "io/data/passages/text_columns.h"
#include "io/data/text/chat.h"
#include "io/data/text/model_tokenizer.h"

namespace flatgrad::runtime {

// One sample, with the tokenizer's template.
struct Passage {
  text::Tokens tokens;
  // For each token: its segment or, for a language model, whether it is to be learnt.
  std::vector<uint8_t> marks;
  int64_t cut = 0;  // How many tokens were dropped.
};

class PassageMaker {
 public:
  // It keeps the references. `longest` is the most tokens of a passage, or 0 for no limit.
  PassageMaker(const text::Tokenizer& tokenizer, const TextInput& model, const TextOptions& options,
               int64_t longest)
      : tokenizer_(tokenizer), model_(model), options_(options), longest_(longest) {}

  // One for each row.
  std::vector<Passage> Make(const TextRecords& records, const TextColumns& columns,
                            Warnings& warnings);

  // That of the chats that it has met, or none.
  std::vector<std::string> chat_format() const {
    return chat_ ? chat_->texts() : std::vector<std::string>();
  }

 private:
  Passage OfRow(const TextColumns& columns, int64_t row, text::Encoder& encoder) const;
  Passage OfTexts(const std::string& first, const std::string* second,
                  text::Encoder& encoder) const;
  Passage OfCompletion(const std::string& prompt, const std::string& completion,
                       text::Encoder& encoder) const;
  Passage OfChat(absl::Span<const text::Message> messages, text::Encoder& encoder) const;
  Passage CutToFit(Passage passage) const;
  text::Specials specials() const {
    return options_.is_plain ? text::Specials::kPlainText : text::Specials::kRecognised;
  }

  const text::Tokenizer& tokenizer_;
  const TextInput& model_;
  const TextOptions& options_;
  const int64_t longest_;
  const text::Tokens stop_tokens_ = text::StopTokens(model_, tokenizer_);
  std::optional<text::ChatFormat> chat_;
};

}  // namespace flatgrad::runtime
