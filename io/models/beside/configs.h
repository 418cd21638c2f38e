// Completes a loaded model's signature from the files that its publisher put beside it. Internal.
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad {

// Reads the nodes (runtime/transform/signature/from_nodes.h), and the names of classes from a
// config.json in `folder`, which may be empty for none. What the model's file has stated stays.
void DescribePorts(Graph& graph, const std::string& folder);

// How pictures are prepared, from transformers' preprocessor_config.json or processor_config.json,
// or timm's config.json, in `folder` or above it if it is named "onnx". A signature that knows its
// pictures or tables already is left alone. A configuration that is damaged or cannot be followed
// is noted as such and not refused, since the model may never be given a picture.
void ReadPublishedPictures(const std::string& folder, Graph& graph);

}  // namespace flatgrad
