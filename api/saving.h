// Saves a model in the format that a path's extension names, for the API and the command alike.
// Internal; a format that cannot hold it is refused (refusal.h).
#pragma once

#include <string>

#include "flatgrad/graph/graph.h"

namespace flatgrad::api {

bool NamesWeightsFile(const std::string& path);  // .safetensors or .npz.

// Refuses all but the formats that can hold any graph: .fg and its JSON form.
void RequireGraphFormat(const std::string& path);

// Refuses now what SaveModel would refuse for its format alone.
void RequireModelFormat(const std::string& origin, const std::string& path);

// `origin` is the file that the graph came from, or "". Weights are written back into a copy of it
// for .onnx. A file of weights gets the parameters that have values, and batch norms' statistics.
void SaveModel(const Graph& graph, const std::string& origin, const std::string& path);

}  // namespace flatgrad::api
