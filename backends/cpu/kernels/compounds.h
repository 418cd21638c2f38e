// Loops that do several element-wise ops on float32 in one pass, with no tile between them: a bias
// with its activation, and the like. Each gives the very bits of its ops one by one, and takes any
// count of columns.
#pragma once

#include <cstdint>

#include "absl/types/span.h"
#include "backends/cpu/kernels/elementwise.h"

namespace flatgrad::kernels {

inline constexpr int kMaxCompoundTiles = 4;
inline constexpr int kMaxCompoundNumbers = 6;

// As an ElementLoop. No number may be NaN.
using CompoundLoop = void (*)(const Tile& out, const Tile* tiles, const float* numbers,
                              int64_t rows, int64_t columns);

// A piece of a formula, in which an op stands before its operands.
struct Term {
  enum Kind : uint8_t { kTile, kNumber, kOp };
  Kind kind;
  uint8_t code;  // The index of the tile or number, or the ElementOp.
};

struct Compound {
  absl::Span<const Term> formula;
  CompoundLoop loop;
};

// For the best instruction set of this CPU. Of two that could fit one op, the first does more.
absl::Span<const Compound> Compounds();

}  // namespace flatgrad::kernels
