// An explanation, for the command and the calls. Internal; bad input is refused (refusal.h).
#pragma once

#include "api/cpp/job.h"
#include "flatgrad/explain.h"

namespace flatgrad::api {

// Of `sources`, or else of the arrays among the settings. It saves any file that those name.
Explanation ExplainJob(Job& job, const Settings& settings, const runtime::Sources& sources);

// In explanation_lists.cc. Each sample gets its `top` columns or tokens, or with 0 the usual
// number.
std::string ExplanationText(const Explanation& explanation, int64_t top, size_t most_samples);
std::string ExplanationTable(const Explanation& explanation, int64_t top);  // As CSV.

}  // namespace flatgrad::api
