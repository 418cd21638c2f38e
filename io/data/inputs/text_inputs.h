// Files of text as a model's inputs. Internal; bad data is refused (refusal.h).
#pragma once

#include "io/data/inputs/opener.h"

namespace flatgrad::runtime {

// Whether the sources' tables are text for the graph's tokens.
bool AreTexts(const Graph& graph, const Sources& sources, const DataOptions& options);

// Adds the samples for the tokens and for the labels of opened.task. Training also notes in
// opened.preparation how it has read them.
void OpenTexts(const Graph& graph, const Sources& sources, const Need& need,
               const DataContext& context, Opened& opened);

}  // namespace flatgrad::runtime
