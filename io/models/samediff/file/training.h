// The training configuration and the updater's state in a SameDiff file. Internal.
#pragma once

#include "graph/graph.h"
#include "io/models/samediff/file/container.h"

namespace flatgrad::importers::samediff {

// Stores them in `graph` (see stored_training.h), if the file has any. A configuration that
// flatgrad cannot follow is stored as unsupported, and the model still runs.
void ReadTraining(Container& file, Graph& graph);

}  // namespace flatgrad::importers::samediff
