// Text from a language model, which docs/generating.md describes.
#pragma once

#include <functional>

#include "flatgrad/model.h"

namespace flatgrad {

// One turn of a chat. What it says is never read as a control token.
struct Message {
  std::string role;  // "system", "user" or "assistant".
  std::string content;
};

struct Generation {
  std::string text;             // What the model added to the prompt.
  std::vector<int64_t> tokens;  // The same, without the stop token that ended it.
  // "stop_token", "max_tokens", "model_length", or "stopped" by the callback.
  std::string end;
  int64_t prompt_tokens = 0;
  int64_t seed = 0;  // As the option "seed", it draws the same tokens again.

  // The time to the first token is the sum of these two. A model's first call plans longest, since
  // it also lays out the weights.
  double planning_seconds = 0;
  double prompt_seconds = 0;
  double tokens_per_second = 0;  // After the first.

  std::string json;  // As `flatgrad generate --json` prints it.
  std::vector<std::string> warnings;
};

// Gets the text of each token as it comes, in whole UTF-8 characters, and so now and then none. It
// returns whether to go on.
using TextCallback = std::function<bool(absl::string_view text)>;

// Continues the prompt, or with the option "chat" answers it. The model keeps its plans for later
// calls, and any number of threads may call at once.
FLATGRAD_API absl::StatusOr<Generation> Generate(const Model& model, absl::string_view prompt,
                                                 const Options& options = {},
                                                 const TextCallback& on_text = nullptr);
// Gives the assistant's next turn.
FLATGRAD_API absl::StatusOr<Generation> Chat(const Model& model, absl::Span<const Message> messages,
                                             const Options& options = {},
                                             const TextCallback& on_text = nullptr);

}  // namespace flatgrad
