// Saves a model in the format that a path's extension names, for the API and the command alike.
// Internal; a format that cannot hold it is refused (refusal.h).
#pragma once

#include <string>
#include <vector>

#include "graph/graph.h"
#include "io/files/job_files.h"
#include "io/files/output_file.h"

namespace flatgrad::api {

bool NamesWeightsFile(const std::string& path);  // .safetensors or .npz.
bool NamesOnnxFile(const std::string& path);
bool NamesTfliteFile(const std::string& path);

// Whether that file would hold the graph's adapter, and nothing else of it.
bool SavesAdapter(const Graph& graph, const std::string& path);

// As JobFiles::WritesOver, for all that saving the graph there writes. An adapter is a folder of
// two files, so that folder is made.
void ClaimOutput(const Graph& graph, const std::string& path, const std::string& origin,
                 JobFiles& files);

// Refuses the formats that cannot hold a graph.
void RequireGraphFormat(const std::string& path);

// Refuses now what SaveModel would refuse for the format or the graph, with no example.
void RequireSavable(const Graph& graph, const std::string& path);

// What the format would leave out of all that the model has learnt.
std::vector<std::string> WarningsOfSaving(const Graph& graph, const std::string& path);

// A file that holds words from the model's data, such as categories, is as private as the inputs.
Privacy PrivacyOfModel(const Graph& graph, const JobFiles& files, const std::string& path);

// For .onnx and .tflite, the weights are written back into the model that the graph was read from.
// Without one, the graph is exported, for which `example` may have inputs; that may give warnings.
// A file of weights gets them in their module's terms (module_weights.h), or else the graph's
// adapter.
std::vector<std::string> SaveModel(const Graph& graph, const std::string& path,
                                   const JobFiles& files, const NamedTensors& example = {});

// All that `write` gives. It is called twice, so that the string never has to grow and move.
std::string WrittenBytes(absl::FunctionRef<void(ByteSink)> write);

}  // namespace flatgrad::api
