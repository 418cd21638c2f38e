// Makes of a language model the graph that reads some tokens of one text and scores the next, in a
// form whose shapes stay the same from token to token. Internal; a model that cannot be used so is
// refused (refusal.h).
#pragma once

#include <vector>

#include "graph/graph.h"

namespace flatgrad::runtime {

enum class Caching : uint8_t {
  // The model has no caches. It reads the whole text for each token, padded at the end.
  kNone,
  // Each cache has spare room at its end, into which its attention writes.
  kInPlace,
  // Each cache is padded at its start, as the shorter texts of a batch are. The graph gives only
  // the new rows. The model needs a mask and positions for that.
  kPadded,
  // The same with no padding, so that each token has shapes of its own.
  kExact,
};

struct Decoding {
  Caching caching = Caching::kNone;
  // Some models turn their keys by other angles once a text is longer than one of these.
  Ints turning_points;

  // New inputs: where the last token lies in the text, int64[1], and what multiplies the logits.
  ValueId last_position = kNoValue;
  ValueId sharpness = kNoValue;

  ValueId best = kNoValue;           // The likeliest next token.
  ValueId probabilities = kNoValue;  // Of each token, in float32.
  ValueId logits = kNoValue;         // Likewise, before the sharpness.
  std::vector<ValueId> caches;       // For each of the signature's. A state always comes whole.
};

// The dtype in which the graph takes and gives a cache. Attention computes in float32, and would
// widen all of a narrower cache for each token.
constexpr DType HeldAs(DType stated) { return IsHalf(stated) ? kFloat32 : stated; }

// `has_past` goes to a model that asks whether its caches hold anything.
Decoding MakeDecoding(Graph& graph, bool has_past);

}  // namespace flatgrad::runtime
