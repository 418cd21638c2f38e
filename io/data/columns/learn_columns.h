// Decides which of a table's columns feed which input, and how. Internal.
#pragma once

#include "io/data/columns/columns.h"

namespace flatgrad::runtime {

// Adds the task's features and labels to `preparation`. All the columns go to the task's inputs,
// but for empty ones, ignored ones, the rows' numbers and, if the rest then fit, others that only
// tell rows apart. What it holds already stays, unless `options` ask for something else. Numbers
// are scaled only if it `trains`. Refuses (refusal.h) columns that do not fit.
void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  bool trains, Preparation& preparation, Warnings* warnings);

}  // namespace flatgrad::runtime
