#include "io/data/passages/passages.h"

#include <numeric>

#include "base/threads.h"
#include "io/files/bounded_json.h"
#include "io/files/json.h"

namespace flatgrad::runtime {
namespace {

using Messages = std::vector<text::Message>;

// Each thread learns the common words anew, which takes about as long as this much text.
constexpr size_t kLeastBytesOfAThread = size_t{1} << 16;

// A text, or a list of parts that are text.
std::string ContentOf(const Json& content) {
  if (content.is_string()) return content;
  std::string joined;
  Require(content.is_array(), "a message has no text as its \"content\".");
  for (const Json& part : content) {
    Require(FieldOf(part, "text").is_string(), "a part of a message is not text.");
    joined += part["text"].get_ref<const std::string&>();
  }
  return joined;
}

// As OpenAI's files have them, or ShareGPT's.
void AppendMessages(const std::string& cell, Messages& messages) {
  const Json list = ParseBoundedJson(cell);
  constexpr char kForm[] =
      "messages must be a JSON list such as [{\"role\": \"user\", \"content\": \"...\"}].";
  Require(list.is_array(), kForm);
  for (const Json& item : list) {
    const bool is_shared = item.contains("from");
    const char* role = is_shared ? "from" : "role";
    const char* content = is_shared ? "value" : "content";
    Require(FieldOf(item, role).is_string() && item.contains(content), kForm);
    Require(FieldOf(item, "tool_calls").empty(),
            "\"tool_calls\" are not supported. Write them into the message's content.");
    messages.push_back({item[role] == "human" ? "user"
                        : item[role] == "gpt" ? "assistant"
                                              : item[role].get<std::string>(),
                        ContentOf(item[content]),
                        /*is_learnt=*/!item.contains("weight") || item["weight"] != 0});
  }
}

// The rows at which to part them into at most `count` runs of equally many bytes, and their end.
std::vector<int64_t> EvenRuns(const TextColumns& columns, int64_t rows, size_t count) {
  std::vector<size_t> ends(rows);
  for (const RecordColumn* column : columns.All()) {
    for (int64_t row = 0; row < rows; ++row) ends[row] += column->cells[row].size() + 1;
  }
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  count = std::clamp<size_t>(ends.back() / kLeastBytesOfAThread, 1, count);
  std::vector<int64_t> starts;
  for (size_t run = 0; run <= count; ++run) {
    starts.push_back(std::ranges::upper_bound(ends, ends.back() * run / count) - ends.begin());
  }
  return starts;
}

}  // namespace

std::vector<Passage> PassageMaker::Make(const TextRecords& records, const TextColumns& columns,
                                        Warnings& warnings) {
  const bool completes = !model_.next_token.empty() && columns.second != nullptr;
  for (const RecordColumn* column : columns.All()) {
    Require(
        !column->holds_json || column == columns.messages || (completes && column != columns.text),
        Quoted(column->name), " holds lists or objects, and not text.");
  }
  const bool has_chats =
      columns.messages != nullptr ||
      (completes && (columns.first->holds_json || columns.second->holds_json ||
                     !options_.chat_format.empty() || !model_.chat_format.empty()));
  if (has_chats && !chat_) {
    chat_.emplace(options_.chat_format, model_, tokenizer_);
    if (!chat_->warning().empty()) warnings.push_back(chat_->warning());
  }
  std::vector<Passage> passages(records.size());
  const std::vector<int64_t> starts = EvenRuns(columns, records.size(), ArenaThreads());
  ForEachInParallel(starts.size() - 1, [&](size_t run) {
    text::Encoder encoder(tokenizer_);
    for (int64_t row = starts[run]; row < starts[run + 1]; ++row) {
      passages[row] = Locating([&] { return absl::StrCat("row ", records.rows[row]); },
                               [&] { return OfRow(columns, row, encoder); });
    }
  });
  return passages;
}

Passage PassageMaker::OfRow(const TextColumns& columns, int64_t row, text::Encoder& encoder) const {
  const auto has = [&](const RecordColumn* column) {
    return column != nullptr && !column->cells[row].empty();
  };
  Messages messages;
  if (has(columns.messages)) {
    AppendMessages(columns.messages->cells[row], messages);
    return OfChat(messages, encoder);
  }
  if (columns.first == nullptr ||
      (has(columns.text) && !has(columns.first) && !has(columns.second))) {
    return OfTexts(has(columns.text) ? columns.text->cells[row] : "", nullptr, encoder);
  }
  const std::string& first = columns.first->cells[row];
  const std::string& second = columns.second->cells[row];
  if (model_.next_token.empty()) return OfTexts(first, &second, encoder);
  if (!chat_) return OfCompletion(first, second, encoder);
  const auto append = [&](const RecordColumn* column, const char* role) {
    if (!has(column)) return;
    if (column->holds_json) return AppendMessages(column->cells[row], messages);
    messages.push_back({role, column->cells[row]});
  };
  append(columns.first, "user");
  for (text::Message& message : messages) message.is_learnt = false;
  append(columns.second, "assistant");
  return OfChat(messages, encoder);
}

Passage PassageMaker::OfTexts(const std::string& first, const std::string* second,
                              text::Encoder& encoder) const {
  const text::Tokens tokens = encoder.Encode(first, specials());
  text::Framed framed =
      second == nullptr ? tokenizer_.Frame(tokens, std::nullopt, longest_)
                        : tokenizer_.Frame(tokens, encoder.Encode(*second, specials()), longest_);
  if (!model_.next_token.empty()) std::ranges::fill(framed.segments, 1);
  return {std::move(framed.tokens), std::move(framed.segments), framed.cut};
}

// The model also learns to stop after it.
Passage PassageMaker::OfCompletion(const std::string& prompt, const std::string& completion,
                                   text::Encoder& encoder) const {
  std::vector<size_t> starts;
  const text::Tokens tokens = encoder.Encode({{prompt, specials()}, {completion}}, &starts);
  Passage passage{tokenizer_.Started(tokens)};
  passage.marks.resize(passage.tokens.size() - tokens.size() + starts[1]);
  if (!completion.empty() && !stop_tokens_.empty()) passage.tokens.push_back(stop_tokens_[0]);
  passage.marks.resize(passage.tokens.size(), 1);
  return CutToFit(std::move(passage));
}

Passage PassageMaker::OfChat(absl::Span<const text::Message> messages,
                             text::Encoder& encoder) const {
  const bool prompts = messages.empty() || messages.back().role != "assistant";
  text::Chat chat = chat_->Encode(messages, prompts, encoder);
  return CutToFit({std::move(chat.tokens), {chat.is_reply.begin(), chat.is_reply.end()}});
}

Passage PassageMaker::CutToFit(Passage passage) const {
  if (longest_ == 0 || std::ssize(passage.tokens) <= longest_) return passage;
  passage.cut = std::ssize(passage.tokens) - longest_;
  passage.tokens.resize(longest_);
  passage.marks.resize(longest_);
  return passage;
}

}  // namespace flatgrad::runtime
