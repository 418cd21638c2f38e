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

// The next token, where the logit of each token in the text is divided by `penalty`, or multiplied
// if it is negative. `scores` is room to work in.
int64_t Penalised(const Reading& reading, double penalty, double temperature, Sampler& sampler,
                  std::vector<float>& scores) {
  const absl::Span<const float> logits = reading.logits();
  scores.assign(logits.begin(), logits.end());
  for (const int64_t token : reading.text()) {
    if (token >= std::ssize(logits)) continue;
    const double logit = logits[token];
    scores[token] = static_cast<float>(
        std::clamp<double>(logit < 0 ? logit * penalty : logit / penalty, -FLT_MAX, FLT_MAX));
  }
  const int64_t best = std::ranges::max_element(scores) - scores.begin();
  if (temperature == 0) return best;
  const float largest = scores[best];
  double sum = 0;
  for (float& score : scores) {
    score = std::exp(static_cast<float>((score - largest) / temperature));
    sum += score;
  }
  for (float& score : scores) score = static_cast<float>(score / sum);
  return sampler.Draw(scores);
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
  const double penalty = options.repetition_penalty.value_or(model.text().repetition_penalty);
  std::vector<float> scores;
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
    const int64_t token = penalty != 1 ? Penalised(reading, penalty, temperature, sampler, scores)
                          : temperature > 0 ? sampler.Draw(probabilities)
                                            : reading.best();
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
