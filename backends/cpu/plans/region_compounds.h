// Finds the ops of a region that one compound loop (kernels/compounds.h) can do. Internal.
#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/plans/region.h"

namespace flatgrad::cpu {

// An op while its region is built, when it names its operands by the ops that define them.
struct DraftOp : Region::Op {
  std::optional<kernels::ElementOp> on_floats;  // What it does, if its operands are float32.
  std::optional<float> number;                  // What a splat shows, if float32 and not NaN.
  const std::byte* element = nullptr;           // A splat's.
  // The op whose float32 result this one holds in float64, or holds the square of.
  int widened = kNone;
  int squared = kNone;
  double element_ns = 0;
};

// Puts compounds in the place of the ops that they do, where nothing else needs those ops' results,
// and drops what is then unused. The compounds' numbers are added to `numbers`.
void FormCompounds(std::vector<DraftOp>& ops, std::vector<float>& numbers);

}  // namespace flatgrad::cpu
