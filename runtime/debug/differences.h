// Judges one gradient by finite differences. It knows nothing of graphs. Internal.
//
// The operand moves along a random direction v, which gives each output's slope and, from the third
// and fourth differences, a bound on that slope's error. Outputs at a kink or lost in rounding get
// a zero upstream u. For the rest, u . slopes must equal partner(u) . v. A mismatch is bisected to
// one element, and is a fault only if that element alone shows it at several step sizes.
#pragma once

#include <functional>
#include <optional>

#include "runtime/debug/numbers.h"

namespace flatgrad::debug {

// A node as a function of one operand. All its float outputs lie end to end, as do its upstreams.
struct Subject {
  Numbers x;
  Numbers outputs;   // At x.
  Numbers upstream;  // The real one.
  // All NaN where it cannot run. Each `shake` but 0 moves the other operands a little, its own way.
  std::function<Numbers(const Numbers& x, uint64_t shake)> forward;
  std::function<Numbers(const Numbers& x, const Numbers& upstream)> partner;
  double epsilon;         // Of the arithmetic in those two.
  bool thorough = false;  // Whether to probe it piece by piece, where one direction sees little.
};

enum class Verdict : uint8_t { kRight, kCannotTell, kAtKink, kWrong };  // The gravest last.

struct Mismatch {
  int64_t element;
  double got;
  double expected;
  Numbers upstream;
  bool real_upstream;  // Or else a random one.
};

// One measurement, for trying explanations of a mismatch.
struct Probe {
  Numbers direction;  // It leaves the mismatched element alone, if there are others.
  Numbers slopes;
  Numbers upstream;
  double tolerance;  // Of upstream . slopes.
};

struct Judgement {
  Verdict verdict;
  std::optional<Mismatch> mismatch;  // These two come with kWrong.
  std::vector<Probe> probes;
};

Judgement Judge(const Subject& subject, uint64_t key);

// The sum of products, where a zero weight hides whatever it meets.
double Weighted(const Numbers& weights, const Numbers& numbers);

}  // namespace flatgrad::debug
