// How a model's publisher prepares its pictures, from the files that lie beside the model:
// transformers' preprocessor_config.json or processor_config.json, or timm's config.json. Internal.
#pragma once

#include <string>

#include "graph/graph.h"

namespace flatgrad {

// Looks in `folder`, and above it if it is named "onnx". A signature that knows its pictures or
// tables already is left alone. A configuration that is damaged or cannot be followed is noted as
// such and not refused, since the model may never be given a picture.
void ReadPublishedPictures(const std::string& folder, Graph& graph);

}  // namespace flatgrad
