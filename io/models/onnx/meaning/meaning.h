// Settles the role of each tensor that an ONNX file stores, where the file does not say.
#pragma once

#include "absl/container/flat_hash_set.h"
#include "graph/graph.h"
#include "graph/stored_tensors.h"

namespace flatgrad::importers::onnx_format {

struct StoredValues {
  absl::flat_hash_set<std::string> constant_nodes;  // The results of those that have a place.
  absl::flat_hash_set<std::string> inputs;          // The model's own, and not those of its loops.
  bool from_pytorch = false;
};

// All initializers come in as parameters, and only the tensors that train go out as such. Entries
// of `tensors` that have evidence are followed, and the others completed. docs/signature.md has the
// rules.
void SettleRoles(const StoredValues& stored, Graph& graph, StoredTensors& tensors);

}  // namespace flatgrad::importers::onnx_format
