#include "api/cpp/saving.h"

#include "absl/strings/match.h"
#include "api/cpp/job.h"
#include "graph/signature.h"
#include "io/arrays/array_file.h"
#include "io/models/model_file.h"
#include "io/models/onnx/writing/writer.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::api {
namespace {

bool NamesOnnxFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".onnx"); }

bool HoldsWords(const Graph& graph) {
  return std::ranges::any_of(graph.signature().preparation.columns, [](const auto& input) {
    return std::ranges::any_of(input.second.features,
                               [](const Feature& feature) { return !feature.words.empty(); });
  });
}

void SaveWeights(const Graph& graph, const std::string& path) {
  RequireArrayFiles();
  OrRefuse(SaveArrayFile(runtime::ModuleWeightsOf(graph), path));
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

void RequireModelFormat(bool is_from_onnx, const std::string& path) {
  if (NamesWeightsFile(path)) return;
  if (!NamesOnnxFile(path)) return RequireGraphFormat(path);
  if constexpr (!Keeps("onnx")) RefuseLeftOut("ONNX", "onnx");
  Require(is_from_onnx, path,
          ": flatgrad only writes weights back into the ONNX file that they came from, and this "
          "model has none. Name a .fg or .safetensors file.");
}

std::vector<std::string> WarningsOfSaving(const Graph& graph, const std::string& path) {
  if (!NamesWeightsFile(path) || graph.signature().preparation.empty()) return {};
  return {path +
          " will hold the weights alone. Only .fg, .json and .onnx files keep the scaling and the "
          "class names."};
}

void SaveModel(const Graph& graph, const std::string& path, const JobFiles& files) {
  RequireModelFormat(graph.source != nullptr, path);
  if (NamesWeightsFile(path)) return SaveWeights(graph, path);
  const WriteOptions options{HoldsWords(graph) ? PrivacyOfCopy(files.inputs(), path)
                                               : Privacy::kUsual};
  if (!NamesOnnxFile(path)) return OrRefuse(SaveGraph(graph, path, options));
  if constexpr (Keeps("onnx")) OrRefuse(WriteOnnxWeights(graph, path, options));
}

}  // namespace flatgrad::api
