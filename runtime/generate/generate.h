// Continues a text, token by token. Internal; bad input is refused (refusal.h).
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/generate/language_model.h"
#include "runtime/generate/options.h"

namespace flatgrad::runtime {

struct Beginning {
  std::vector<int64_t> prompt;
  Ints stop_tokens;
  int64_t seed = 0;
};

struct Continuation {
  enum End : uint8_t { kStopToken, kMaxTokens, kModelLength, kCaller };

  std::vector<int64_t> tokens;  // Without the stop token.
  End end = kStopToken;

  // All before the first token is one of these two. The first call also lays out the weights.
  double planning_seconds = 0;
  double prompt_seconds = 0;
  // From the first token to the last. It is 0 with fewer than two.
  double tokens_per_second = 0;
};

// `take` gets each token as it comes, and returns whether to go on.
Continuation Generate(const LanguageModel& model, const Beginning& beginning,
                      const GenerateOptions& options, const ops::RunControl& control,
                      absl::FunctionRef<bool(int64_t)> take);

}  // namespace flatgrad::runtime
