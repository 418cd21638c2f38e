// Scaled dot-product attention and its gradient, with no matrix of scores among the operands.
//
// q is [heads..., queries, depth], k [heads..., keys, depth] and v [heads..., keys, width], and
// none is empty. The masks are [heads..., queries, keys]. The floats of `bias` are added to the
// scores, and the bools of `seen` are true where a query sees a key. What `seen` or `causal` hides
// from a query never reaches it, even if that is not finite.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// `queries` are those of all heads. A softmax costs each score about as much as 16 more steps of
// depth.
inline double AttentionFlops(int64_t queries, int64_t keys, int64_t depth, int64_t width,
                             bool backward) {
  const int64_t steps = backward ? 3 * depth + 2 * width : depth + width;
  return 2 * static_cast<double>(queries) * static_cast<double>(keys) *
         static_cast<double>(steps + 16);
}

// q, k, v, [bias], [seen] -> y, and [heads..., queries, 2] for the partner.
struct Attention {
  static constexpr bool kFused = true;
  double scale;
  bool causal;  // Query i sees keys 0 to i.
  // With this, and never with `causal`, nothing is hidden. Instead the number takes the place of
  // the scaled product of a query and a key that it does not see.
  std::optional<double> fill;
  bool zero_if_blind;  // A query whose scores are all -inf gives zeros, and not NaN.

  const char* name() const { return "attention"; }
  Attrs Parameters() const {
    Attrs parameters = {{"scale", scale}, {"causal", causal}, {"zero_if_blind", zero_if_blind}};
    if (fill) parameters.Set("fill", *fill);
    return parameters;
  }
  double Flops(TypeSpan inputs) const { return FlopsOf(inputs, /*backward=*/false); }
  Types Infer(TypeSpan inputs) const {
    return {PerQuery(inputs[0], inputs[2].shape.back()), PerQuery(inputs[0], 2)};
  }

  void Reference(const Arrays& arrays) const {
    const int64_t width = arrays.input_types[2].shape.back();
    for (int64_t query = 0; query < arrays.output_types[0].size() / width; ++query) {
      const std::vector<Score> scores = ScoresOf(arrays, query, /*masks=*/3);
      double largest = -HUGE_VAL;
      double sum = 0;
      for (const Score& each : scores) largest = std::fmax(largest, each.score);
      if (largest == -HUGE_VAL) largest = 0;
      for (const Score& each : scores) sum += std::exp(each.score - largest);
      const double factor = sum == 0 && zero_if_blind ? 0 : 1 / sum;
      for (int64_t i = 0; i < width; ++i) {
        double y = 0;
        for (const Score& each : scores) {
          y += std::exp(each.score - largest) * arrays.Get(2, each.key * width + i);
        }
        arrays.Set(0, query * width + i, y * factor);
      }
      arrays.Set(1, 2 * query, largest);
      arrays.Set(1, 2 * query + 1, factor);
    }
  }

  // Keys and queries count through all heads.
  struct Score {
    int64_t key;
    double score;
    bool filled;
  };
  // Of the keys that are not hidden from a query. `masks` is where those start among the inputs.
  std::vector<Score> ScoresOf(const Arrays& arrays, int64_t query, int64_t masks) const {
    const int64_t queries = arrays.input_types[0].shape.end()[-2];
    const int64_t keys = arrays.input_types[1].shape.end()[-2];
    const int64_t depth = arrays.input_types[0].shape.back();
    const int64_t last = std::ssize(arrays.input_types) - 1;
    const bool has_seen = arrays.input_types[last].dtype == kBool;
    const bool has_bias = masks <= last - (has_seen ? 1 : 0);
    std::vector<Score> scores;
    for (int64_t j = 0; j < (causal ? std::min(keys, query % queries + 1) : keys); ++j) {
      const bool unseen = has_seen && arrays.Get(last, query * keys + j) == 0;
      if (unseen && !fill) continue;
      const int64_t key = query / queries * keys + j;
      double dot = 0;
      for (int64_t i = 0; i < depth; ++i) {
        dot += arrays.Get(0, query * depth + i) * arrays.Get(1, key * depth + i);
      }
      const double bias = has_bias ? arrays.Get(masks, query * keys + j) : 0;
      scores.push_back({key, (unseen ? *fill : dot * scale) + bias, unseen});
    }
    return scores;
  }

  static TensorType PerQuery(TensorType q, int64_t columns) {
    q.shape.back() = columns;
    return q;
  }

  static double FlopsOf(TypeSpan inputs, bool backward) {
    return AttentionFlops(PerQuery(inputs[0], 1).size(), inputs[1].shape.end()[-2],
                          inputs[0].shape.back(), inputs[2].shape.back(), backward);
  }
};

// q, k, v, y, upstream, what Attention kept, [bias], [seen] -> the gradients of q, k, v and the
// bias
struct AttentionBp {
  static constexpr bool kFused = true;
  Attention forward;

  const char* name() const { return "attention_bp"; }
  Attrs Parameters() const { return forward.Parameters(); }
  double Flops(TypeSpan inputs) const { return Attention::FlopsOf(inputs, /*backward=*/true); }
  Types Infer(TypeSpan inputs) const {
    return {inputs[0], inputs[1], inputs[2],
            Attention::PerQuery(inputs[0], inputs[1].shape.end()[-2])};
  }

  void Reference(const Arrays& arrays) const {
    const int64_t keys = arrays.input_types[1].shape.end()[-2];
    const int64_t depth = arrays.input_types[0].shape.back();
    const int64_t width = arrays.input_types[2].shape.back();
    std::vector<std::vector<double>> sums;
    for (const TensorType& type : arrays.output_types) sums.emplace_back(type.size());
    for (int64_t query = 0; query < arrays.input_types[0].size() / depth; ++query) {
      for (const auto& [key, score, filled] : forward.ScoresOf(arrays, query, /*masks=*/6)) {
        const double weight =
            std::exp(score - arrays.Get(5, 2 * query)) * arrays.Get(5, 2 * query + 1);
        double gain = 0;  // Of the loss, from giving this key more weight and the others less.
        for (int64_t i = 0; i < width; ++i) {
          const double upstream = arrays.Get(4, query * width + i);
          gain +=
              Chain(upstream, arrays.Get(2, key * width + i) - arrays.Get(3, query * width + i));
          sums[2][key * width + i] += Chain(upstream, weight);
        }
        const double d_score = sums[3][query * keys + key % keys] = Chain(gain, weight);
        for (int64_t i = 0; i < depth && !filled; ++i) {
          sums[0][query * depth + i] +=
              Chain(d_score, forward.scale * arrays.Get(1, key * depth + i));
          sums[1][key * depth + i] +=
              Chain(d_score, forward.scale * arrays.Get(0, query * depth + i));
        }
      }
    }
    for (int64_t output = 0; output < std::ssize(sums); ++output) {
      for (int64_t i = 0; i < std::ssize(sums[output]); ++i) arrays.Set(output, i, sums[output][i]);
    }
  }
};

}  // namespace flatgrad::primitives
