// The bounds on one fuzzed input's work. bounds.cc holds those that need no caller's help.
#pragma once

#include "ops/primitives/primitive.h"

namespace flatgrad::testing {

// Ends a long loop, and cancels the run after a second of CPU time from now. So what libFuzzer
// reports as a hang is work that a user could not have cancelled either.
ops::RunControl BoundedControl();

}  // namespace flatgrad::testing
