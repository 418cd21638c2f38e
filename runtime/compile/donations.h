// Which outputs may be written in the memory of an input, so that an array is updated in place.
// Internal.
#pragma once

#include <vector>

#include "runtime/compile/excerpt.h"
#include "runtime/compile/plan.h"

namespace flatgrad::runtime {

// Those whose line updates a whole input, and depends on every other line that reads it. Any order
// in which a back end may run the lines then has the others first.
std::vector<Donation> FindDonations(const Program& program, absl::Span<const Id> outputs,
                                    AtHand at_hand);

}  // namespace flatgrad::runtime
