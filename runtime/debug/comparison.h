// Holds two ways of computing the same values against each other. Internal.
//
// Rounding may be all that is left of a sum that cancels, or may tip a value over a kink. So a gap
// counts only if it is much larger than what jittering the inputs by a few roundings does.
#pragma once

#include <string>
#include <vector>

#include "runtime/debug/trace.h"

namespace flatgrad::debug {

inline constexpr int kJitters = 3;
inline constexpr double kSpreads = 10;  // How many times the effect of jitter a gap must be.

double ToleranceOf(DType dtype);
double CoarsestTolerance(const Trace& trace);

// The problem with its inputs and parameters jittered. Constants may decide shapes.
Problem Jittered(Problem problem, uint64_t key);

struct Gap {
  double size = 0;
  int64_t element = 0;
  double got = 0;
  double expected = 0;
};

// The widest one, less `relative` times the element. Unless `strict`, an expected value that is not
// finite matches anything.
Gap GapBetween(const Tensor& got, const Tensor& expected, double relative = 0, bool strict = false);

// A value of the graph, or its gradient.
struct Quantity {
  ValueId id;
  bool gradient;

  ValueId In(const Trace& trace) const {
    return gradient ? trace.GradientOf(id) : trace.outermost[id];
  }
};

// Those that the trace holds, in the order in which they are computed.
std::vector<Quantity> Computed(const Trace& trace, absl::Span<const ValueId> ids, bool gradient);
Tensors FromTrace(const Trace& trace, absl::Span<const Quantity> quantities);

// At the step that made the value, or else under the value's own name.
Finding FindingFor(const Trace& trace, ValueId value, const char* kind);
void Place(Finding& finding, const Gap& gap, const Tensor& expected);
std::string At(const Finding& finding);  // " at [2,3]", or nothing.

}  // namespace flatgrad::debug
