// What attention's masks say about some queries of one head: which keys need no work, and what
// becomes of the scores of the others.
//
// A key is *hidden* if `causal`, or `seen` without a fill, keeps it from a query. It is *dark* if
// the masks lower its score so far that its weight is usually exactly 0. Since a dark key still
// counts if it is not finite or no other key is any better, it is left out only after a check.
//
// Ranges of keys start on an even one, and are cut only there, so as to keep pairs whole.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/attention_tiles.h"

namespace flatgrad::kernels {

class Mask {
 public:
  // Some keys, of which those outside `bright` are dark to every query.
  struct Light {
    Interval before;
    Interval bright;
    Interval after;
    float ceiling;  // The most that the masks add to the scores of those.
  };

  // For the masks of a tile of `rows`.
  static float* TakeRoom(Room& room, int64_t rows) { return room.TakeTile(rows + rows / 4 + 1); }

  Mask(const Head& head, const AttentionLoops& loops, Interval queries);

  // Without the keys at either end that are hidden from every query.
  Interval Unhidden(Interval keys) const;
  Light LightOf(Interval keys) const;
  // Whether some `dark` keys change nothing for queries whose scores reach these `maxima`.
  bool Outshone(Interval dark, float ceiling, const float* maxima) const;

  // Turns a tile of products into scores. `steps` lead to the next query and the next key. If it
  // replaces any, it returns a tile, in `room`, that has 0 in their places.
  const uint8_t* Apply(float* tile, Steps steps, Interval keys, float* room) const;

 private:
  Extremes BiasOf(Interval keys) const;
  Extremes SeenOf(Interval keys) const;

  const Head head_;
  const AttentionLoops& loops_;
  const Interval queries_;
  Matrix<float> bias_;  // Both start at the first query.
  Matrix<uint8_t> seen_;
};

}  // namespace flatgrad::kernels
