// Keeps a job's outputs off its data. Internal.
#pragma once

#include "flatgrad/graph/job_files.h"
#include "flatgrad/runtime/data/sources.h"

namespace flatgrad::runtime {

// Adds the sources to the inputs of `files`, with the pictures in those that are folders.
void ReadsSources(const Sources& sources, JobFiles& files);

}  // namespace flatgrad::runtime
