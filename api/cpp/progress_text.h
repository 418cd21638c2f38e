// A run's progress in words, for the command's terminal and for Python's. Internal. It names no
// type of the engine, so that the command can include it.
#pragma once

#include <string>

#include "flatgrad/training.h"

namespace flatgrad::api {

// Neither ends its line.
std::string BarOf(const Progress& now);        // After a step.
std::string EpochLineOf(const Progress& now);  // After an epoch.

}  // namespace flatgrad::api
