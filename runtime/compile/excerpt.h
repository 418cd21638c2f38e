// The part of a program that some values need, found and copied in time that follows its own size,
// and not the program's. Internal.
#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "runtime/compile/liveness.h"

namespace flatgrad::runtime {

// Whether a dense value needs no line, as inputs and stored constants never do.
using AtHand = absl::FunctionRef<bool(Id root)>;

// In order.
std::vector<int> LinesBehind(const Program& program, absl::Span<const Id> values, AtHand at_hand);

struct Excerpt {
  Program program;
  std::vector<Id> outputs;
  std::vector<Id> inputs;  // What each of its inputs is in the whole program.
};

// Values that are `given` become inputs, and those that are `known` stored constants.
Excerpt TakeExcerpt(const Program& program, absl::Span<const Id> outputs, AtHand given,
                    const KnownValues& known);

}  // namespace flatgrad::runtime
