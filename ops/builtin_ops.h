// The built-in ops of a trimmed library (graph/trimming.h). Internal.
#pragma once

#include "absl/strings/string_view.h"

namespace flatgrad::ops {

// Refuses (refusal.h) an op that the full library has and this one lacks, or that op's partner.
void RefuseIfLeftOut(absl::string_view op);

}  // namespace flatgrad::ops
