#include "flatgrad/generate.h"

#include <nlohmann/json.hpp>
#include <random>

#include "api/cpp/jobs.h"
#include "api/cpp/model_state.h"
#include "base/wording.h"
#include "graph/signature.h"
#include "io/data/text/chat.h"
#include "io/data/text/model_tokenizer.h"
#include "runtime/generate/generate.h"

namespace flatgrad {
namespace api {
namespace {

using runtime::Continuation;
using runtime::LanguageModel;

std::shared_ptr<const LanguageModel> LanguageModelOf(const Job& job, const Settings& settings,
                                                     LanguageModels& kept) {
  const runtime::Backend& backend = settings.request.backend();
  {
    const std::lock_guard lock(kept.mutex);
    if (const auto found = kept.by_backend.find(&backend); found != kept.by_backend.end()) {
      return found->second;
    }
  }
  const auto model =
      job.OnModel([&] { return std::make_shared<const LanguageModel>(job.graph, backend); });
  const std::lock_guard lock(kept.mutex);
  return kept.by_backend.try_emplace(&backend, model).first->second;
}

// A prompt as a chat's turns, or none if it is to be continued as it is.
std::vector<text::Message> MessagesOf(const Prompt& prompt, const Settings& settings,
                                      const TextInput& model, Job& job) {
  const runtime::GenerateOptions& options = settings.generate;
  const bool is_asked_for = !prompt.messages.empty() || !options.system.empty() ||
                            !settings.data.text.chat_format.empty();
  Require(!is_asked_for || options.chat.value_or(true),
          "--no-chat goes with no messages, --system or --chat-format.");
  if (!options.chat.value_or(is_asked_for || !model.chat_format.empty())) {
    if (!model.chat_template.empty() && !options.chat) {
      job.warnings.emplace_back(
          "this model was tuned for chats, but the prompt is continued as it is. Add --chat to get "
          "an answer to it.");
    }
    return {};
  }
  std::vector<text::Message> messages;
  if (!options.system.empty()) messages.push_back({"system", options.system});
  if (prompt.messages.empty()) messages.push_back({"user", std::string(prompt.text)});
  for (const Message& each : prompt.messages) messages.push_back({each.role, each.content});
  return messages;
}

// Adds the token that ends a turn to the `stop_tokens`.
text::Tokens TokensOf(const Prompt& prompt, const Settings& settings, const TextInput& model,
                      const text::Tokenizer& tokenizer, Job& job, Ints& stop_tokens) {
  size_t bytes = prompt.text.size() + settings.generate.system.size();
  for (const Message& each : prompt.messages) bytes += each.content.size();
  Require(bytes <= Prompt::kMostBytes, "the prompt has over ", Prompt::kMostBytes >> 20,
          " MiB, which is more than any model reads.");
  const std::vector<text::Message> messages = MessagesOf(prompt, settings, model, job);
  if (messages.empty()) {
    return tokenizer.Started(tokenizer.Encode(prompt.text, text::Specials::kRecognised));
  }
  const text::ChatFormat format(settings.data.text.chat_format, model, tokenizer);
  if (!format.warning().empty()) job.warnings.push_back(format.warning());
  if (format.stop_token()) stop_tokens.push_back(*format.stop_token());
  text::Encoder encoder(tokenizer);
  return format.Encode(messages, /*prompts=*/true, encoder).tokens;
}

void Describe(Continuation found, const Settings& settings, Job& job, Generation& result) {
  constexpr const char* kEnds[] = {"stop_token", "max_tokens", "model_length", "stopped"};
  if (found.end == Continuation::kModelLength) {
    job.warnings.push_back(absl::StrCat("the text was cut off at the model's length, after ",
                                        found.tokens.size(), " new tokens."));
  } else if (found.end == Continuation::kMaxTokens && !settings.generate.max_tokens) {
    job.warnings.push_back(absl::StrCat("the text was cut off after ", found.tokens.size(),
                                        " tokens. --max-tokens allows more."));
  }
  result.tokens = std::move(found.tokens);
  result.end = kEnds[found.end];
  result.planning_seconds = found.planning_seconds;
  result.prompt_seconds = found.prompt_seconds;
  result.tokens_per_second = found.tokens_per_second;
  result.json = nlohmann::json{{"text", result.text},
                               {"tokens", result.tokens},
                               {"end", result.end},
                               {"prompt_tokens", result.prompt_tokens},
                               {"seed", result.seed},
                               {"planning_seconds", result.planning_seconds},
                               {"prompt_seconds", result.prompt_seconds},
                               {"tokens_per_second", result.tokens_per_second}}
                    .dump() +
                "\n";
}

absl::StatusOr<Generation> GenerateFrom(const Model& model, const Prompt& prompt,
                                        const Options& options, const TextCallback& on_text) {
  return Entry([&] {
    const Settings settings(options, kGenerate);
    ModelJob job(model);
    Generation result = OnThreads(settings.call.threads, [&] {
      return GenerateJob(job, settings, prompt, job.model.language_models, on_text);
    });
    result.warnings = InOptionWords(std::exchange(job.warnings, {}));
    return result;
  });
}

}  // namespace

Generation GenerateJob(Job& job, const Settings& settings, const Prompt& prompt,
                       LanguageModels& kept, const TextCallback& on_text) {
  if constexpr (!Keeps("generate")) RefuseLeftOut("the code that generates text", "generate");
  if constexpr (!Keeps("text")) RefuseLeftOut("the code for tokenizers", "text");
  const std::shared_ptr<const LanguageModel> model = LanguageModelOf(job, settings, kept);
  const std::shared_ptr<const text::Tokenizer> tokenizer = text::TokenizerOf(job.graph);
  const text::Tokens stops = text::StopTokens(model->text(), *tokenizer);
  runtime::Beginning beginning = {.stop_tokens = {stops.begin(), stops.end()}};
  if (!model->text().unfollowed.empty()) {
    job.warnings.push_back(absl::StrCat("the model's publisher generates with ",
                                        QuotedList(model->text().unfollowed),
                                        ", which flatgrad lacks, so its text may differ."));
  }
  const text::Tokens tokens =
      TokensOf(prompt, settings, model->text(), *tokenizer, job, beginning.stop_tokens);
  job.ShowWarnings();
  beginning.prompt.assign(tokens.begin(), tokens.end());
  beginning.seed = settings.model.seed ? *settings.model.seed : std::random_device()();

  Generation result = {.prompt_tokens = std::ssize(tokens), .seed = beginning.seed};
  text::Decoder decoder(*tokenizer, tokens);
  bool goes_on = true;
  const auto add = [&](const std::string& text) {
    result.text += text;
    if (on_text && goes_on) RefusingExceptions([&] { goes_on = on_text(text); });
    return goes_on;
  };
  Continuation found = runtime::Generate(
      *model, beginning, settings.generate, {settings.call.cancelled, settings.call.max_iterations},
      [&](int64_t token) { return add(decoder.Next(static_cast<text::Token>(token))); });
  if (const std::string rest = decoder.Finish(); !rest.empty()) add(rest);
  Describe(std::move(found), settings, job, result);
  return result;
}

}  // namespace api

absl::StatusOr<Generation> Generate(const Model& model, absl::string_view prompt,
                                    const Options& options, const TextCallback& on_text) {
  return api::GenerateFrom(model, {.text = prompt}, options, on_text);
}

absl::StatusOr<Generation> Chat(const Model& model, absl::Span<const Message> messages,
                                const Options& options, const TextCallback& on_text) {
  if (messages.empty()) return absl::InvalidArgumentError("the chat has no messages.");
  return api::GenerateFrom(model, {.messages = messages}, options, on_text);
}

}  // namespace flatgrad
