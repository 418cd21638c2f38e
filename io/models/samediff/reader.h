// Graphs saved by SameDiff and libnd4j: a bare FlatGraph, one shard, or an .sdz archive of shards.
#pragma once

#include <string>
#include <vector>

#include "base/os.h"
#include "graph/graph.h"

namespace flatgrad {

// Also true for a file that is cut short or from 2018, so that ReadSameDiff can say so.
bool LooksLikeSameDiff(absl::string_view bytes);

// Refuses (see refusal.h) a damaged file. What it cannot translate becomes a node whose op starts
// with "samediff::", so that only a request that needs it is refused. Tensors may share `bytes`.
Graph ReadSameDiff(const SharedBytes& bytes);

// Sorted names, synonyms and backward forms included. A legacy op's has its kind after it, as in
// "relu (Scalar)".
std::vector<std::string> SupportedSameDiffOps();

}  // namespace flatgrad
