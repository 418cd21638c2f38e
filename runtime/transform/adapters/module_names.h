// What a model's layers were called in the framework, which is how peft finds them. Internal.
//
// The signature says so for the floats of PyTorch's exports. A quantiser or a builder of models
// writes no such record, and leaves only the names of nodes and tensors.
#pragma once

#include "runtime/transform/adapters/layers.h"

namespace flatgrad::runtime {

// Fills in the parts of layers that lie in `body`, which is `graph` or one of its functions. A
// layer of no known module goes by its stored tensor's name.
void NameModules(const Graph& graph, const Graph& body, std::vector<Layer>& layers);

// For a model of ONNX Runtime GenAI's builder, notes in the signature which of the modules' tensors
// its floats hold, so that an adapter can bring or save them whole.
void NameBuiltTensors(Graph& graph, absl::Span<const Layer> layers);

// What that builder has added to the module's tensor of this name: 1 for the norms of a model that
// scales by 1 + weight, and else 0.
double BuiltOffsetOf(const Graph& graph, absl::string_view tensor);

// Ends the name of a layer whose weights are no longer its module's, since a norm went into them.
inline constexpr char kFoldedSuffix[] = "_with_norm";

}  // namespace flatgrad::runtime
