// Sums up an assessment for people and for programs. Internal.
#pragma once

#include "flatgrad/evaluate.h"
#include "io/data/inputs/assessment.h"

namespace flatgrad::api {

Scorecard ScorecardOf(const runtime::Assessment& assessment);

}  // namespace flatgrad::api
