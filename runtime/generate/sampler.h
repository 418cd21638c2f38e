// Draws a token from a language model's probabilities. Internal.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

#include "absl/types/span.h"

namespace flatgrad::runtime {

class Sampler {
 public:
  // It keeps the `top_k` likeliest tokens, or all for 0, and of those the fewest that have `top_p`
  // of their probability. Of equals, the lower id is the likelier.
  Sampler(int64_t top_k, double top_p, uint64_t seed) : top_k_(top_k), top_p_(top_p), bits_(seed) {}

  // The probabilities are finite, and one at least is above 0.
  int64_t Draw(absl::Span<const float> probabilities);

 private:
  struct Candidate {
    float probability;
    int32_t token;

    bool operator<(const Candidate& other) const {
      return probability != other.probability ? probability > other.probability
                                              : token < other.token;
    }
  };

  // Each leaves the candidates that remain.
  void KeepLikeliest(absl::Span<const float> probabilities);
  void KeepAbove(absl::Span<const float> probabilities, double floor);
  void KeepNucleus(double mass);

  int64_t top_k_;
  double top_p_;
  std::mt19937_64 bits_;
  std::vector<Candidate> candidates_;
};

}  // namespace flatgrad::runtime
