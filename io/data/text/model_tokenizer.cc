#include "io/data/text/model_tokenizer.h"

#include <deque>
#include <filesystem>
#include <mutex>

#include "absl/hash/hash.h"
#include "absl/strings/strip.h"
#include "base/about.h"
#include "base/brief_mutex.h"
#include "graph/signature.h"
#include "io/data/text/tokenizer_file.h"
#include "io/files/bounded_json.h"
#include "io/files/paths.h"

namespace flatgrad::text {
namespace {

constexpr size_t kKeptTokenizers = 4;

struct Kept {
  size_t hash;  // Of its JSON.
  std::shared_ptr<const Tokenizer> tokenizer;
  // The latest model whose own it is. To read a large file again would take longer than a short
  // run.
  std::weak_ptr<const TextInput> owner;
  std::filesystem::file_time_type written;  // When that one's file was, if it has one.
};

struct TokenizerText {
  std::string origin;  // For messages.
  SharedBytes json;
};

// "" for the one that the model holds, or for none.
std::string PathOf(const Graph& graph, const std::string& chosen) {
  const TextInput* text = graph.signature().preparation.text.get();
  if (!chosen.empty() || text == nullptr) return chosen;
  const bool is_held = graph.metadata.contains(kHeldTokenizer);
  return is_held && !text->tokenizer_is_chosen ? "" : text->tokenizer;
}

std::filesystem::path FileAt(const std::filesystem::path& path) {
  return IsFolder(path) ? path / "tokenizer.json" : path;
}

TokenizerText TextOf(const Graph& graph, const std::string& chosen) {
  Require(HasTokenizer(graph, chosen),
          "text needs a tokenizer, but no tokenizer.json lies beside the model. Name one with "
          "--tokenizer.");
  const std::filesystem::path path = FileAt(PathOf(graph, chosen));
  if (path.empty()) return {"the model's own tokenizer", {graph.metadata.at(kHeldTokenizer)}};
  return {path, About(path.native(), [&] { return ReadJsonText(path, kMaxTokenizerBytes); })};
}

}  // namespace

bool HasTokenizer(const Graph& graph, const std::string& chosen) {
  return !PathOf(graph, chosen).empty() || graph.metadata.contains(kHeldTokenizer);
}

std::shared_ptr<const Tokenizer> TokenizerOf(const Graph& graph, const std::string& chosen) {
  static runtime::BriefMutex mutex;
  static auto& latest = *new std::deque<Kept>;
  const auto owner = chosen.empty() ? graph.signature().preparation.text : nullptr;
  std::error_code error;
  const auto written = std::filesystem::last_write_time(FileAt(PathOf(graph, chosen)), error);
  std::unique_lock lock(mutex);
  for (const Kept& kept : latest) {
    if (owner && kept.owner.lock() == owner && kept.written == written) return kept.tokenizer;
  }
  lock.unlock();
  const TokenizerText text = TextOf(graph, chosen);
  const size_t hash = absl::Hash<absl::string_view>()(text.json.view);
  lock.lock();
  if (const auto found = std::ranges::find(latest, hash, &Kept::hash); found != latest.end()) {
    std::tie(found->owner, found->written) = std::pair(owner, written);
    return found->tokenizer;
  }
  lock.unlock();
  auto made = About(text.origin, [&] { return std::make_shared<const Tokenizer>(text.json.view); });
  Kept oldest;  // It is freed once the lock is.
  const std::lock_guard relock(mutex);
  latest.push_front({hash, made, owner, written});
  if (latest.size() > kKeptTokenizers) {
    oldest = std::move(latest.back());
    latest.pop_back();
  }
  return made;
}

void KeepTokenizer(Graph& graph, const std::string& chosen) {
  std::string json(absl::StripPrefix(TextOf(graph, chosen).json.view, "\xEF\xBB\xBF"));
  graph.metadata[kHeldTokenizer] = std::move(json);
  // The tokenizer that it had before is no longer its own.
  if (auto& text = graph.EditSignature().preparation.text)
    text = std::make_shared<TextInput>(*text);
}

Tokens StopTokens(const TextInput& model, const Tokenizer& tokenizer) {
  Tokens tokens(model.stop_tokens.begin(), model.stop_tokens.end());
  if (!tokens.empty()) return tokens;
  for (const char* spelling : {"<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<|im_end|>",
                               "<|eot_id|>", "<end_of_turn>", "<|end|>"}) {
    const std::optional<Token> token = tokenizer.Find(spelling);
    if (token && tokenizer.IsSpecial(*token)) tokens.push_back(*token);
  }
  return tokens;
}

}  // namespace flatgrad::text
