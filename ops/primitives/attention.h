// Scaled dot-product attention and its gradient, with no matrix of scores among the operands.
//
// q is [heads..., queries, depth], k [heads..., keys, depth] and v [heads..., keys, width], and
// none is empty. A mask is [heads..., queries, keys]: true where a query sees a key, or floats that
// are added to the scores. What is hidden from a query never reaches it, even if that is not
// finite.
#pragma once

#include <algorithm>
#include <cmath>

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

// q, k, v, [mask] -> y, and [heads..., queries, 2] for the partner. A query that sees no key gives
// 0.
struct Attention {
  static constexpr bool kFused = true;
  double scale;
  bool causal;  // Query i sees keys 0 to i.

  const char* name() const { return "attention"; }
  Attrs Parameters() const { return {{"scale", scale}, {"causal", causal}}; }
  double Flops(TypeSpan inputs) const { return FlopsOf(inputs, /*backward=*/false); }
  Types Infer(TypeSpan inputs) const {
    return {PerQuery(inputs[0], inputs[2].shape.back()), PerQuery(inputs[0], 2)};
  }

  void Reference(const Arrays& arrays) const {
    const int64_t width = arrays.input_types[2].shape.back();
    for (int64_t query = 0; query < arrays.output_types[0].size() / width; ++query) {
      const Scores scores = ScoresOf(arrays, query, /*mask=*/3);
      double largest = -HUGE_VAL;
      double sum = 0;
      for (const auto& [key, score] : scores) largest = std::fmax(largest, score);
      for (const auto& [key, score] : scores) sum += std::exp(score - largest);
      for (int64_t i = 0; i < width; ++i) {
        double y = 0;
        for (const auto& [key, score] : scores) {
          y += std::exp(score - largest) / sum * arrays.Get(2, key * width + i);
        }
        arrays.Set(0, query * width + i, y);
      }
      arrays.Set(1, 2 * query, largest);
      arrays.Set(1, 2 * query + 1, 1 / sum);
    }
  }

  // The keys that a query sees, with their scores. Keys and queries count through all heads.
  using Scores = std::vector<std::pair<int64_t, double>>;
  Scores ScoresOf(const Arrays& arrays, int64_t query, size_t mask) const {
    const int64_t queries = arrays.input_types[0].shape.end()[-2];
    const int64_t keys = arrays.input_types[1].shape.end()[-2];
    const int64_t depth = arrays.input_types[0].shape.back();
    Scores scores;
    for (int64_t j = 0; j < (causal ? std::min(keys, query % queries + 1) : keys); ++j) {
      double bias = mask < arrays.input_types.size() ? arrays.Get(mask, query * keys + j) : 0;
      if (arrays.input_types.back().dtype == kBool) bias = bias != 0 ? 0 : -HUGE_VAL;
      if (bias == -HUGE_VAL) continue;
      const int64_t key = query / queries * keys + j;
      double dot = 0;
      for (int64_t i = 0; i < depth; ++i) {
        dot += arrays.Get(0, query * depth + i) * arrays.Get(1, key * depth + i);
      }
      scores.emplace_back(key, dot * scale + bias);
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

// q, k, v, y, upstream, what Attention kept, [mask] -> the gradients of q, k, v and the scores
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
      for (const auto& [key, score] : forward.ScoresOf(arrays, query, /*mask=*/6)) {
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
        for (int64_t i = 0; i < depth; ++i) {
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
