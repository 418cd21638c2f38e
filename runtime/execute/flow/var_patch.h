// An array as the few parts in which it differs from a newer one. So the tape of a loop that writes
// a row at a time grows by a row at a time. Internal.
#pragma once

#include <vector>

#include "runtime/execute/flow/var.h"

namespace flatgrad::runtime {

// Null unless the two have one type, and the changes would save most of a large array. `blocks` is
// scratch.
Var ChangesBetween(VarPool& pool, const Var& older, const Var& newer, std::vector<int64_t>& blocks);

// The older array, in the newer one's memory if nothing else holds that.
Var Patched(VarPool& pool, Var newer, const Var& changes);

}  // namespace flatgrad::runtime
