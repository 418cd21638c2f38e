// A rule that is one of our ops as it is, stated as a line of text. Internal.
#pragma once

#include "io/models/samediff/rules/translation.h"

namespace flatgrad::importers::samediff {

// Follows a line such as "svd(a) -> s u v; full_uv=?I0 calc_uv=?I1". The node may leave out the
// last results, and any argument. Among the operands,
//   [x]           may be left out
//   #ids          holds positions or sizes
//   #size=I       does too, and is the integer arguments if the node lacks it
//   x...          stands for all that follow, as it does among the results
// and an attribute is
//   I0, T0, B0    the first integer, real or bool
//   I0...         the integers from there on
//   ?I0           whether that is not 0
//   I0:a|b        the choice with that number
//   seed          a number of the node's own
// The word !B0 says that this bool must not be set.
Values SpellCall(absl::string_view line, Translation& t);

}  // namespace flatgrad::importers::samediff
