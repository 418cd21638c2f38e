// What an ONNX model's values mean, where its nodes alone do not say.
#pragma once

#include <onnx/onnx_pb.h>

#include "absl/container/flat_hash_set.h"
#include "graph/stored_tensors.h"
#include "io/models/kit/draft.h"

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

// Adds to the signature the axes that the file calls the batch, and of a scikit-learn model its
// classes and that it takes a table's numbers as they are. Entries that are there already stay.
void StatePorts(const onnx::ModelProto& model, Graph& graph);

// Turns each dequantize that just undoes a quantize into a fake_quantize of that one's operand.
// Where the two differ, or nodes between them move or choose among the integers, it reads a copy of
// that path which holds the integers as floats, in the same body of `draft`. A layer that is
// quantised dynamically gets such a pair too.
void JoinQuantizePairs(Graph& graph, Draft& draft);

}  // namespace flatgrad::importers::onnx_format
