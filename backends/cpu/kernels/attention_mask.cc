#include "backends/cpu/kernels/attention_mask.h"

#include <algorithm>
#include <cmath>

namespace flatgrad::kernels {
namespace {

constexpr float kDark = -5000;       // Half of the mildest mask in use, which is BERT's.
constexpr float kVanishingGap = 88;  // So far below the largest score, a weight is exactly 0.

// Takes runs of keys off both ends for as long as they are `idle`. The longest come first, since
// each question about a tile's mask reads a cache line for every query.
template <typename Idle>
Interval Trimmed(Interval keys, const Idle& idle) {
  for (const int64_t run : {64, 16, 2}) {
    while (keys.size() > 0) {
      const int64_t last = std::max(keys.begin, (keys.end - 1) / run * run);
      if (!idle({last, keys.end})) break;
      keys.end = last;
    }
    while (keys.size() > run && idle({keys.begin, keys.begin + run})) keys.begin += run;
  }
  return keys;
}

// Whether `holds` in the two corners where a causal or a sliding mask fails first.
template <typename T, typename Holds>
bool InCorners(const Matrix<T>& mask, int64_t queries, Interval keys, const Holds& holds) {
  return holds(*mask.From(queries - 1, keys.begin).data) && holds(*mask.From(0, keys.end - 1).data);
}

}  // namespace

Mask::Mask(const Head& head, const AttentionLoops& loops, Interval queries)
    : head_(head),
      loops_(loops),
      queries_(queries),
      bias_(head.Of(head.operands.bias, head.shape.bias)),
      seen_(head.Of(head.operands.seen, head.shape.seen)) {
  if (bias_.data != nullptr) bias_ = bias_.From(queries.begin, 0);
  if (seen_.data != nullptr) seen_ = seen_.From(queries.begin, 0);
}

Extremes Mask::BiasOf(Interval keys) const {
  if (bias_.data == nullptr) return {0, 0};
  return loops_.scores->extremes(bias_.From(0, keys.begin), queries_.size(), keys.size());
}

Extremes Mask::SeenOf(Interval keys) const {
  if (seen_.data == nullptr) return {1, 1};
  return loops_.scores->byte_extremes(seen_.From(0, keys.begin), queries_.size(), keys.size());
}

Interval Mask::Unhidden(Interval keys) const {
  if (head_.shape.causal) keys.end = std::clamp(RoundUp(queries_.end, 2), keys.begin, keys.end);
  if (seen_.data == nullptr || head_.shape.fill) return keys;
  return Trimmed(keys, [&](Interval run) {
    return InCorners(seen_, queries_.size(), run, std::logical_not()) && SeenOf(run).greatest == 0;
  });
}

Mask::Light Mask::LightOf(Interval keys) const {
  const std::optional<float> fill = seen_.data != nullptr ? head_.shape.fill : std::nullopt;
  float ceiling = -INFINITY;
  const auto is_dark = [](float added) { return added <= kDark; };
  const auto dark_with = [&](float added) {
    if (is_dark(added)) ceiling = std::max(ceiling, added);
    return is_dark(added);
  };
  const auto dark = [&](Interval run) {
    if (fill && InCorners(seen_, queries_.size(), run, std::logical_not()) &&
        SeenOf(run).greatest == 0) {
      return dark_with(*fill + BiasOf(run).greatest);
    }
    return bias_.data != nullptr && fill.value_or(0) <= 0 &&
           InCorners(bias_, queries_.size(), run, is_dark) && dark_with(BiasOf(run).greatest);
  };
  const Interval bright = fill || bias_.data != nullptr ? Trimmed(keys, dark) : keys;
  return {{keys.begin, bright.begin}, bright, {bright.end, keys.end}, ceiling};
}

bool Mask::Outshone(Interval dark, float ceiling, const float* maxima) const {
  if (dark.size() == 0) return true;
  const AttentionShape& shape = head_.shape;
  const auto magnitude = [&](const Matrix<float>& x, Interval rows, int64_t columns) {
    return loops_.scores->extremes(x.From(rows.begin, 0), rows.size(), columns).Magnitude();
  };
  if (!std::isfinite(magnitude(head_.v(), dark, shape.value_depth))) return false;
  // Twice the largest product that there can be, for its roundings.
  const float bound = 2 * static_cast<float>(shape.depth) * std::fabs(shape.scale) *
                      magnitude(head_.q(), queries_, shape.depth) *
                      magnitude(head_.k(), dark, shape.depth);
  return std::all_of(maxima, maxima + queries_.size(),
                     [&](float max) { return ceiling + bound < max - kVanishingGap; });
}

const uint8_t* Mask::Apply(float* tile, Steps steps, Interval keys, float* room) const {
  if (!head_.shape.causal && bias_.data == nullptr && seen_.data == nullptr) return nullptr;
  const int64_t count = queries_.size();
  const auto [rows, columns] =
      steps.row == 1 ? std::pair(keys.size(), count) : std::pair(count, keys.size());
  const bool on_diagonal = head_.shape.causal && keys.end > queries_.begin + 1;
  uint8_t* seen = nullptr;
  if (on_diagonal || SeenOf(keys).least == 0) {
    constexpr uint8_t kSeen = 1;
    seen = reinterpret_cast<uint8_t*>(room + rows * kTileWidth);
    CopyMatrix(loops_, seen, steps,
               seen_.data != nullptr ? seen_.From(0, keys.begin) : Matrix<uint8_t>{&kSeen, {0, 0}},
               count, keys.size());
    for (int64_t key = std::max(keys.begin, queries_.begin); on_diagonal && key < keys.end; ++key) {
      uint8_t* earlier = seen + (key - keys.begin) * steps.column;
      const int64_t blind = std::min(count, key - queries_.begin);
      for (int64_t i = 0; i < blind; ++i) earlier[i * steps.row] = 0;
    }
  }
  // A fill takes the bias, but what is hidden stays so whatever the bias is.
  const std::optional<float> fill = head_.shape.fill;
  if (seen != nullptr && fill) loops_.scores->replace_unseen(tile, seen, *fill, rows, columns);
  if (BiasOf(keys).Magnitude() != 0) {
    CopyMatrix(loops_, room, steps, bias_.From(0, keys.begin), count, keys.size());
    loops_.scores->add(tile, room, rows, columns);
  }
  if (seen != nullptr && !fill) loops_.scores->replace_unseen(tile, seen, -INFINITY, rows, columns);
  return seen;
}

}  // namespace flatgrad::kernels
