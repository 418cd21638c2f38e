// Text from a language model, in C.
#include "api/c/handles.h"

namespace {

// What a flatgrad_generation points into.
struct OwnedGeneration : flatgrad_generation {
  explicit OwnedGeneration(flatgrad::Generation wrapped)
      : flatgrad_generation{}, found(std::move(wrapped)) {
    text = found.text.c_str();
    text_size = found.text.size();
    tokens = found.tokens.data();
    token_count = found.tokens.size();
    end = found.end.c_str();
    prompt_tokens = found.prompt_tokens;
    seed = found.seed;
    planning_seconds = found.planning_seconds;
    prompt_seconds = found.prompt_seconds;
    tokens_per_second = found.tokens_per_second;
    json = found.json.c_str();
    warnings = warning_list.data();
  }

  const flatgrad::Generation found;
  const std::vector<const char*> warning_list = flatgrad::c::ListOf(found.warnings);
};

flatgrad::TextCallback CallbackOf(flatgrad_text_callback callback, void* user_data) {
  if (callback == nullptr) return nullptr;
  return [=](absl::string_view text) {
    return callback(std::string(text).c_str(), text.size(), user_data) != 0;
  };
}

}  // namespace

flatgrad_error* flatgrad_generate(const flatgrad_model* model, const char* prompt,
                                  const flatgrad_option* options, flatgrad_text_callback callback,
                                  void* user_data, flatgrad_generation** generation) {
  return Give(generation, [&] {
    return new OwnedGeneration(
        OrRefuse(flatgrad::Generate(ModelOf(model), NonNull(prompt, "the prompt"), FromC(options),
                                    CallbackOf(callback, user_data))));
  });
}

flatgrad_error* flatgrad_chat(const flatgrad_model* model, const flatgrad_message* messages,
                              const flatgrad_option* options, flatgrad_text_callback callback,
                              void* user_data, flatgrad_generation** generation) {
  return Give(generation, [&] {
    std::vector<flatgrad::Message> turns;
    for (const flatgrad_message* each = NonNull(messages, "the messages"); each->role != nullptr;
         ++each) {
      turns.push_back({each->role, NonNull(each->content, "a message's content")});
    }
    return new OwnedGeneration(OrRefuse(
        flatgrad::Chat(ModelOf(model), turns, FromC(options), CallbackOf(callback, user_data))));
  });
}

void flatgrad_generation_free(flatgrad_generation* generation) {
  delete static_cast<OwnedGeneration*>(generation);
}
