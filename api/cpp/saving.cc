#include "api/cpp/saving.h"

#include <filesystem>

#include "api/cpp/job.h"
#include "base/about.h"
#include "graph/signature.h"
#include "io/arrays/array_file.h"
#include "io/exports/onnx_export.h"
#include "io/files/paths.h"
#include "io/models/beside/adapter_files.h"
#include "io/models/kit/source_file.h"
#include "io/models/model_file.h"
#include "io/models/onnx/writing/writer.h"
#include "io/models/tflite/writer.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/adapters/merge.h"
#include "runtime/transform/adapters/peft_weights.h"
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
  if (!graph.signature().tensors.adapter)
    return OrRefuse(SaveArrayFile(runtime::ModuleWeightsOf(graph), path));
  RequireAdapters();
  SavePeftAdapter(runtime::PeftAdapterOf(graph), path);
}

bool MergesAdapter(const Graph& graph, const std::string& path) {
  return graph.signature().tensors.adapter &&
         (NamesTfliteFile(path) || (NamesOnnxFile(path) && WasReadFrom(graph, ".onnx")));
}

// Other formats know no adapters. A new file gets the updates as nodes, and the model's own file
// gets them in its weights wherever those can take them.
std::vector<SideUpdate> DissolveAdapter(Graph& graph, const std::string& path) {
  std::vector<SideUpdate> beside;
  if (!graph.signature().tensors.adapter) return beside;
  RequireAdapters();
  MergesAdapter(graph, path)
      ? runtime::MergeAdapter(graph, Trying(), NamesOnnxFile(path) ? &beside : nullptr)
      : runtime::ForgetAdapter(graph);
  return beside;
}

}  // namespace

bool NamesWeightsFile(const std::string& path) {
  return HasExtension(path, {".safetensors", ".npz"});
}

bool NamesOnnxFile(const std::string& path) { return HasExtension(path, {".onnx"}); }

bool NamesTfliteFile(const std::string& path) { return HasExtension(path, {".tflite"}); }

bool SavesAdapter(const Graph& graph, const std::string& path) {
  return graph.signature().tensors.adapter && NamesWeightsFile(path);
}

void ClaimOutput(const Graph& graph, const std::string& path, const std::string& origin,
                 JobFiles& files) {
  if (SavesAdapter(graph, path)) {
    RequireAdapters();
    std::error_code error;  // The next check tells of it.
    std::filesystem::create_directories(std::filesystem::path(path).parent_path(), error);
    files.WritesOver(path, origin);
    return files.WritesOver(AdapterConfigOf(path), origin.empty() ? "" : AdapterConfigOf(origin));
  }
  files.WritesOver(path, origin);
}

void RequireGraphFormat(const std::string& path) {
  for (const char* extension : {".fb", ".sdz", ".npy", ".npz", ".safetensors"}) {
    Require(!HasExtension(path, {extension}), path, ": flatgrad cannot save a graph as ", extension,
            ". Name a .fg, .json or .onnx file.");
  }
}

void RequireSavable(const Graph& graph, const std::string& path) {
  if (!NamesWeightsFile(path)) RequireGraphFormat(path);
  if (NamesTfliteFile(path)) {
    if constexpr (!Keeps("tflite")) RefuseLeftOut(kTflite, "tflite");
    return About(path, [&] {
      Graph plain = graph;
      DissolveAdapter(plain, path);
      if constexpr (Keeps("tflite")) RequireTfliteWritable(plain, Trying());
    });
  }
  if (MergesAdapter(graph, path)) {
    RequireAdapters();
    About(path, [&] { runtime::RequireMergeable(graph, /*may_stay_beside=*/true); });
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
  if (!NamesOnnxFile(path) && !NamesTfliteFile(path)) {
    OrRefuse(SaveGraph(graph, path, options));
    return {};
  }
  Graph plain = graph;
  const std::vector<SideUpdate> beside = About(path, [&] { return DissolveAdapter(plain, path); });
  if (NamesTfliteFile(path)) {
    if constexpr (!Keeps("tflite")) RefuseLeftOut(kTflite, "tflite");
    if constexpr (Keeps("tflite"))
      About(path, [&] { WriteTfliteWeights(plain, Trying(), path, options); });
  } else if (!WasReadFrom(graph, ".onnx")) {
    if constexpr (!Keeps("export")) RefuseLeftOut(kExport, "export");
    return About(path, [&] { return ExportOnnx(plain, example, Trying(), path, options); });
  } else if constexpr (Keeps("onnx")) {
    OrRefuse(WriteOnnxWeights(plain, path, options, beside));
  }
  return {};
}

std::string WrittenBytes(absl::FunctionRef<void(ByteSink)> write) {
  size_t size = 0;
  write([&](absl::string_view piece) { size += piece.size(); });
  std::string bytes;
  bytes.reserve(size);
  write([&](absl::string_view piece) { bytes.append(piece.data(), piece.size()); });
  return bytes;
}

}  // namespace flatgrad::api
