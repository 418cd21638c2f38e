// Decides which of a table's columns feed which input, and how. Internal.
#pragma once

#include "flatgrad/runtime/data/columns.h"

namespace flatgrad::runtime {

// Adds the task's features and labels to `preparation`, as far as it lacks them. All the columns
// go to the task's inputs, but for empty ones, ignored ones and, if the rest then fit, those that
// only tell rows apart. Refuses (refusal.h) columns that do not fit.
void LearnColumns(absl::Span<const NamedTable> tables, const Task& task, const DataOptions& options,
                  Preparation& preparation, Warnings* warnings);

}  // namespace flatgrad::runtime
