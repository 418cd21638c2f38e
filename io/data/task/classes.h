// Gives the classes in the data their places among a model's outputs. Internal; classes that do not
// fit are refused (refusal.h).
#pragma once

#include <string>

#include "io/data/task/task.h"
#include "io/data/task/words.h"

namespace flatgrad::runtime {

// How many classes the model tells apart, or 0 if that is unknown.
int64_t RoomForClasses(const Task& task);

// `spellings` as classes: each on its own if the model has an output for each.
WordCounts ClassesAmong(const WordCounts& spellings, const Task& task);

// How the labels' input takes one of `found`, which come from `column`. Classes that the model
// knows by name or by number keep their places, also where the data lacks some. If the result has
// another count of classes than the model, that needs a new last layer, which a few stray labels
// never cause.
ColumnInput ClassInput(const Task& task, std::string column, const WordCounts& found,
                       Warnings& warnings);

// States in the signature that the scores in `prediction` are for `classes`.
void RecordClasses(Graph& graph, ValueId prediction, absl::Span<const std::string> classes);

// Those that the signature states for the scores in `prediction`, or none.
std::vector<std::string> StatedClasses(const Graph& graph, ValueId prediction);

}  // namespace flatgrad::runtime
