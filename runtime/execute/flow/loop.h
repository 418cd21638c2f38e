// The expansions of `while` and `scan`. Internal.
#pragma once

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

ops::Exprs ExpandWhile(const Vocabulary& vocabulary, const ops::Call& call);
ops::Exprs ExpandScan(const Vocabulary& vocabulary, const ops::Call& call);

}  // namespace flatgrad::runtime
