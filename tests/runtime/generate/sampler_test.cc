#include "runtime/generate/sampler.h"

#include <cmath>
#include <set>

#include "gtest/gtest.h"

namespace flatgrad::runtime {
namespace {

// Each count lies within four deviations.
void ExpectShares(int64_t top_k, double top_p, const std::vector<double>& weights) {
  constexpr int kDraws = 20'000;
  const std::vector<float> probabilities = {0.1, 0.4, 0, 0.2, 0.1, 0.15, 0.05};
  Sampler sampler(top_k, top_p, 1);
  std::vector<int> counts(probabilities.size());
  for (int draw = 0; draw < kDraws; ++draw) ++counts[sampler.Draw(probabilities)];
  for (size_t token = 0; token < counts.size(); ++token) {
    const double share = weights[token] / std::accumulate(weights.begin(), weights.end(), 0.0);
    EXPECT_NEAR(counts[token], kDraws * share, 4 * std::sqrt(kDraws * share * (1 - share)))
        << "token " << token << " for " << top_k << " and " << top_p;
  }
}

TEST(Sampler, DrawsFromWhatItKeepsInProportion) {
  ExpectShares(0, 1, {10, 40, 0, 20, 10, 15, 5});
  ExpectShares(99, 1, {10, 40, 0, 20, 10, 15, 5});
  ExpectShares(4, 1, {10, 40, 0, 20, 0, 15, 0});
  ExpectShares(0, 0.7, {0, 40, 0, 20, 0, 15, 0});
  ExpectShares(0, 0, {0, 1, 0, 0, 0, 0, 0});
  ExpectShares(3, 0.7, {0, 40, 0, 20, 0, 0, 0});  // 60 of the 75 that three have.
}

TEST(Sampler, AWideNucleusIsTheLikeliestTokens) {
  std::vector<float> probabilities(1024);
  for (int token = 0; token < 1024; ++token)
    probabilities[token] = (token % 4 == 1 ? 5.0F : 1.0F) / 2048;
  Sampler sampler(0, 0.625, 2);
  std::set<int64_t> drawn;
  for (int draw = 0; draw < 300; ++draw) drawn.insert(sampler.Draw(probabilities));
  EXPECT_GT(drawn.size(), 150);
  for (const int64_t token : drawn) EXPECT_EQ(token % 4, 1);
}

}  // namespace
}  // namespace flatgrad::runtime
