// Saves what a training run has made, somewhere, when things go wrong. Files that the user did not
// name replace nothing, and only their owner may read them. Each function returns lines that say
// where the files are, to follow the error's message, and refuses nothing.
#pragma once

#include <string>

#include "graph/graph.h"
#include "io/files/job_files.h"

namespace flatgrad::api {

// The step that was not finite, beside `output`.
std::string SaveFailedStep(const Graph& graph, const NamedTensors& batch,
                           const std::string& output);

// Beside `output`, with `tag` in its name, or else in the working, home or temporary folder. If the
// output's format fails too, it is saved as .fg.
std::string SaveAside(const Graph& graph, const std::string& output, const JobFiles& files,
                      const char* tag);

}  // namespace flatgrad::api
