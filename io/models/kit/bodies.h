// The last step of Draft::Finish.
#pragma once

#include "io/models/kit/draft.h"

namespace flatgrad::importers {

// Moves the draft's bodies out of `flat` into functions, and passes each the values that it reads
// from around it. A `while` that has no "cond" carries its condition as its first value.
Graph OutlineBodies(const Draft& draft, Graph flat);

}  // namespace flatgrad::importers
