#include "runtime/generate/sampler.h"

#include <algorithm>

namespace flatgrad::runtime {

// A heap with the least likely on top, which nearly all tokens fail to beat.
void Sampler::KeepLikeliest(absl::Span<const float> probabilities) {
  for (int32_t token = 0; token < std::ssize(probabilities); ++token) {
    if (std::ssize(candidates_) == top_k_) {
      if (probabilities[token] <= candidates_.front().probability) continue;
      std::pop_heap(candidates_.begin(), candidates_.end());
      candidates_.pop_back();
    }
    candidates_.push_back({probabilities[token], token});
    std::push_heap(candidates_.begin(), candidates_.end());
  }
  std::sort_heap(candidates_.begin(), candidates_.end());
}

void Sampler::KeepAbove(absl::Span<const float> probabilities, double floor) {
  for (int32_t token = 0; token < std::ssize(probabilities); ++token) {
    if (probabilities[token] > floor) candidates_.push_back({probabilities[token], token});
  }
}

// The nucleus is usually a few tokens, so ever longer starts of the list are sorted.
void Sampler::KeepNucleus(double mass) {
  size_t sorted = 0;
  for (size_t kept = 0; kept < candidates_.size();) {
    if (kept == sorted) {
      sorted = std::min(candidates_.size(), 8 * sorted + 32);
      std::partial_sort(candidates_.data() + kept, candidates_.data() + sorted,
                        candidates_.data() + candidates_.size());
    }
    mass -= candidates_[kept++].probability;
    if (mass <= 0) candidates_.resize(kept);
  }
}

int64_t Sampler::Draw(absl::Span<const float> probabilities) {
  const auto mass = [&] {
    double sum = 0;
    for (const Candidate& each : candidates_) sum += each.probability;
    return sum;
  };
  candidates_.clear();
  const bool counts = top_k_ > 0 && top_k_ < std::ssize(probabilities);
  if (counts) {
    KeepLikeliest(probabilities);
  } else {
    // Together, the tokens up to this have at most half of what lies outside the nucleus.
    KeepAbove(probabilities, (1 - top_p_) / 2 / static_cast<double>(probabilities.size()));
  }
  if (top_p_ < 1) KeepNucleus(top_p_ * (counts ? mass() : 1));
  // The standard fixes the generator's bits, but not what its distributions make of them.
  double rest = static_cast<double>(bits_() >> 11) * 0x1p-53 * mass();
  for (const Candidate& each : candidates_) {
    rest -= each.probability;
    if (rest < 0) return each.token;
  }
  return std::min_element(candidates_.begin(), candidates_.end())->token;
}

}  // namespace flatgrad::runtime
