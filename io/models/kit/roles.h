// Settles the role of each tensor that a file stores, where the file does not say.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "graph/graph.h"
#include "graph/stored_tensors.h"

namespace flatgrad::importers {

struct StoredValues {
  absl::flat_hash_set<std::string> constant_nodes;  // The results of those that have a place.
  absl::flat_hash_set<std::string> inputs;          // The model's own, and not those of its loops.
  bool from_pytorch = false;
  // Whether the exporter invented a tensor's name.
  bool (*is_made_up)(absl::string_view name) = [](absl::string_view) { return true; };
};

// All that may train come in as parameters, and only the tensors that do go out as such. Entries
// of `tensors` that have evidence are followed, and the others completed. docs/signature.md has the
// rules.
void SettleRoles(const StoredValues& stored, Graph& graph, StoredTensors& tensors);

// Whether all elements are the same.
bool IsFilled(const Tensor& data);

}  // namespace flatgrad::importers
