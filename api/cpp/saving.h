// Saves a model in the format that a path's extension names, for the API and the command alike.
// Internal; a format that cannot hold it is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/files/job_files.h"

namespace flatgrad::api {

bool NamesWeightsFile(const std::string& path);  // .safetensors or .npz.

// Refuses all but the formats that can hold any graph: .fg and its JSON form.
void RequireGraphFormat(const std::string& path);

// Refuses now what SaveModel would refuse for its format alone.
void RequireModelFormat(bool is_from_onnx, const std::string& path);

// What the format would leave out of all that the model has learnt.
std::vector<std::string> WarningsOfSaving(const Graph& graph, const std::string& path);

// For .onnx, the weights are written back into the model that the graph was read from. A file of
// weights gets them in their module's terms (module_weights.h).
// A model that holds words from its data, such as categories, is as private as the job's inputs.
void SaveModel(const Graph& graph, const std::string& path, const JobFiles& files);

}  // namespace flatgrad::api
