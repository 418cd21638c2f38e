// Keeps a job's outputs off its data. Internal.
#pragma once

#include "io/data/samples/sources.h"
#include "io/files/job_files.h"

namespace flatgrad::runtime {

// Adds the sources to the inputs of `files`, with the pictures in those that are folders.
void ReadsSources(const Sources& sources, JobFiles& files);

}  // namespace flatgrad::runtime
