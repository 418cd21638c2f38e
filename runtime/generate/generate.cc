#include "runtime/generate/generate.h"

#include <algorithm>
#include <cfloat>
#include <chrono>
#include <cmath>

#include "runtime/generate/reading.h"
#include "runtime/generate/sampler.h"

namespace flatgrad::runtime {
namespace {

using Clock = std::chrono::steady_clock;

// The caches start with room for at most so many new tokens. Most answers are shorter, and a padded
// cache costs each token time for all of its room.
constexpr int64_t kUsualAnswer = 512;

double SecondsSince(Clock::time_point start) {
  return Reading::Seconds(Clock::now() - start).count();
}

}  // namespace

Continuation Generate(const LanguageModel& model, const Beginning& beginning,
                      const GenerateOptions& options, const ops::RunControl& control,
                      absl::FunctionRef<bool(int64_t)> take) {
  const auto& [prompt, stop_tokens, seed] = beginning;
  const int64_t given = std::ssize(prompt);
  Require(given > 0, "the prompt has no tokens, and the model needs one at least.");
  Require(given < model.longest(), "the prompt has ", given,
          " tokens, but the model's texts end at ", model.longest(),
          ", with what it adds to them. Shorten the prompt.");
  const int64_t wanted = options.MaxTokens();
  const int64_t most = std::min(wanted, model.longest() - given);
  const double temperature = options.Temperature();
  Sampler sampler(options.top_k, options.top_p.value_or(1), seed);

  Clock::time_point start = Clock::now();
  Reading reading(model, given + std::min(most - 1, kUsualAnswer),
                  temperature > 0 ? std::clamp<double>(1 / temperature, FLT_MIN, FLT_MAX) : 1,
                  control);
  reading.Read(prompt);
  if (most > 1) reading.PlanAhead();
  Continuation result = {.planning_seconds = reading.planning().count()};
  result.prompt_seconds = SecondsSince(start) - result.planning_seconds;

  start = Clock::now();
  for (int64_t read = 0;; ++read) {
    const absl::Span<const float> probabilities = reading.probabilities();
    Require(std::isfinite(probabilities[reading.best()]),
            "the model's logits are not finite after ", given + read,
            " tokens. `flatgrad check` can find the node that is at fault.");
    const int64_t token = temperature > 0 ? sampler.Draw(probabilities) : reading.best();
    if (read > 0) result.tokens_per_second = static_cast<double>(read) / SecondsSince(start);
    if (std::ranges::count(stop_tokens, token) > 0) return result;
    result.tokens.push_back(token);
    const bool goes_on = take(token);
    if (!goes_on || read + 1 == most) {
      using enum Continuation::End;
      result.end = !goes_on ? kCaller : most == wanted ? kMaxTokens : kModelLength;
      return result;
    }
    reading.Read({token});
  }
}

}  // namespace flatgrad::runtime
