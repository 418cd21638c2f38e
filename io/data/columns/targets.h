// Finds the columns that hold the labels, where the user names none. Internal; a table that has
// none is refused (refusal.h).
#pragma once

#include <utility>

#include "io/data/columns/training_tables.h"

namespace flatgrad::runtime {

// Those that `stored` has, or else the likeliest of `open`. The `empty` ones hold no cell.
std::pair<Places, Basis> FindTargets(TrainingTables& tables, const Task& task,
                                     const Preparation& stored, const Places& open,
                                     const Places& empty, Warnings* warnings);

}  // namespace flatgrad::runtime
