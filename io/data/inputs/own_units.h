// A model that was trained elsewhere on a table's numbers as they are would be ruined by scaling
// them, and its file may not say so. Its own predictions do. Internal.
#pragma once

#include "io/data/inputs/opener.h"

namespace flatgrad::runtime {

// Tries an imported model that stores no preparation on some of the rows in `opened`. If it
// predicts their labels well, and best when features or labels are not scaled, stores that
// preparation in `graph` and returns true. The data must then be opened again.
bool KeepOwnUnits(const Opened& opened, Graph& graph, const Evaluator& evaluator);

}  // namespace flatgrad::runtime
