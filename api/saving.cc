#include "flatgrad/api/saving.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "flatgrad/graph/about.h"
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/graph/formats/model_file.h"
#include "flatgrad/graph/formats/onnx/reader.h"
#include "flatgrad/graph/formats/onnx/writer.h"
#include "flatgrad/graph/trimming.h"
#include "flatgrad/runtime/feed.h"
#include "flatgrad/runtime/train/modes.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::api {
namespace {

bool NamesOnnxFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".onnx"); }

void SaveWeights(const Graph& graph, const std::string& path) {
  if constexpr (!Keeps("arrays")) RefuseLeftOut("the code for files of arrays", "arrays");
  NamedTensors arrays = runtime::WeightsOf(graph);
  const std::vector<const Leaf*> leaves = runtime::IndexLeaves(graph);
  for (const ValueId value : runtime::BatchNormStatistics(graph)) {
    arrays[graph.NameOf(value)] = leaves[value]->data;
  }
  OrRefuse(SaveArrayFile(arrays, path));
}

}  // namespace

bool NamesWeightsFile(const std::string& path) {
  return absl::EndsWithIgnoreCase(path, ".safetensors") || absl::EndsWithIgnoreCase(path, ".npz");
}

void RequireGraphFormat(const std::string& path) {
  for (const char* extension : {".onnx", ".fb", ".sdz", ".npy", ".npz", ".safetensors"}) {
    Require(!absl::EndsWithIgnoreCase(path, extension), path, ": flatgrad cannot save a graph as ",
            extension, ". Name a .fg or .json file.");
  }
}

void RequireModelFormat(const std::string& origin, const std::string& path) {
  if (NamesWeightsFile(path)) return;
  if (!NamesOnnxFile(path)) return RequireGraphFormat(path);
  if constexpr (!Keeps("onnx")) RefuseLeftOut("ONNX", "onnx");
  std::error_code error;
  const bool from_onnx = std::filesystem::is_regular_file(origin, error) &&
                         About(origin, [&] { return LooksLikeOnnx(MapFile(origin).view); });
  Require(from_onnx, path,
          ": flatgrad only writes weights back into the ONNX file that they came from, and ",
          origin.empty() ? "this model has" : origin + " is",
          " none. Name a .fg or .safetensors file.");
}

void SaveModel(const Graph& graph, const std::string& origin, const std::string& path) {
  RequireModelFormat(origin, path);
  if (NamesWeightsFile(path)) return SaveWeights(graph, path);
  if (!NamesOnnxFile(path)) return OrRefuse(SaveGraph(graph, path));
  if constexpr (Keeps("onnx")) OrRefuse(WriteOnnxWeights(origin, graph, path));
}

}  // namespace flatgrad::api
