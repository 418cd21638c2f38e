// The expansion of `if`. Internal.
#pragma once

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

ops::Exprs ExpandIf(const Vocabulary& vocabulary, const ops::Call& call);

}  // namespace flatgrad::runtime
