// What bench tells beside its times: a plan's profile as a table, as JSON and as a trace, and the
// program. Internal.
#pragma once

#include <string>

#include "graph/graph.h"
#include "runtime/compile/profile.h"

namespace flatgrad::api {

// The steps in order, with the briefest left out if there are more than a screen or two.
std::string ProfileTable(const Graph& graph, const runtime::Profile& profile);
std::string ProfileJson(const Graph& graph, const runtime::Profile& profile);
// In the Trace Event format, which Perfetto opens.
std::string ProfileTrace(const Graph& graph, const runtime::Profile& profile);

std::string ProgramJson(const std::string& listing);

}  // namespace flatgrad::api
