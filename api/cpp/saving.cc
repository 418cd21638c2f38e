#include "api/cpp/saving.h"

#include "absl/strings/match.h"
#include "api/cpp/job.h"
#include "base/about.h"
#include "graph/signature.h"
#include "io/arrays/array_file.h"
#include "io/exports/onnx_export.h"
#include "io/models/kit/source_file.h"
#include "io/models/model_file.h"
#include "io/models/onnx/writing/writer.h"
#include "io/models/tflite/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/weights/module_weights.h"

namespace flatgrad::api {
namespace {

constexpr char kTflite[] = "saving a TFLite model";
constexpr char kExport[] = "saving a graph as ONNX";

// On made-up inputs a loop may never end.
runtime::SessionEvaluator Trying() {
  return runtime::SessionEvaluator(0, {.max_iterations = 10'000});
}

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

bool NamesOnnxFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".onnx"); }

bool NamesTfliteFile(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".tflite"); }

void RequireGraphFormat(const std::string& path) {
  for (const char* extension : {".fb", ".sdz", ".npy", ".npz", ".safetensors"}) {
    Require(!absl::EndsWithIgnoreCase(path, extension), path, ": flatgrad cannot save a graph as ",
            extension, ". Name a .fg, .json or .onnx file.");
  }
}

void RequireSavable(const Graph& graph, const std::string& path) {
  if (!NamesWeightsFile(path)) RequireGraphFormat(path);
  if (NamesTfliteFile(path)) {
    if constexpr (!Keeps("tflite")) RefuseLeftOut(kTflite, "tflite");
    if constexpr (Keeps("tflite")) About(path, [&] { RequireTfliteSource(graph); });
  }
  if (!NamesOnnxFile(path) || WasReadFrom(graph, ".onnx") || graph.nodes.empty()) return;
  if constexpr (!Keeps("export")) RefuseLeftOut(kExport, "export");
  About(path, [&] { RequireExportable(graph, Trying()); });
}

std::vector<std::string> WarningsOfSaving(const Graph& graph, const std::string& path) {
  if (!NamesWeightsFile(path) || graph.signature().preparation.empty()) return {};
  return {path +
          " will hold the weights alone. Only .fg, .json, .onnx and .tflite files keep the scaling "
          "and the "
          "class names."};
}

Privacy PrivacyOfModel(const Graph& graph, const JobFiles& files, const std::string& path) {
  return HoldsWords(graph) ? PrivacyOfCopy(files.inputs(), path) : Privacy::kUsual;
}

std::vector<std::string> SaveModel(const Graph& graph, const std::string& path,
                                   const JobFiles& files, const NamedTensors& example) {
  if (NamesWeightsFile(path)) {
    SaveWeights(graph, path);
    return {};
  }
  RequireGraphFormat(path);
  const WriteOptions options{PrivacyOfModel(graph, files, path)};
  if (NamesTfliteFile(path)) {
    RequireSavable(graph, path);
    if constexpr (Keeps("tflite"))
      About(path, [&] { WriteTfliteWeights(graph, Trying(), path, options); });
  } else if (!NamesOnnxFile(path)) {
    OrRefuse(SaveGraph(graph, path, options));
  } else if (!WasReadFrom(graph, ".onnx")) {
    if constexpr (!Keeps("export")) RefuseLeftOut(kExport, "export");
    return About(path, [&] { return ExportOnnx(graph, example, Trying(), path, options); });
  } else if constexpr (Keeps("onnx")) {
    OrRefuse(WriteOnnxWeights(graph, path, options));
  }
  return {};
}

}  // namespace flatgrad::api
