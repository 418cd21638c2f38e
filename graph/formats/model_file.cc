#include "flatgrad/graph/formats/model_file.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "flatgrad/graph/formats/array_file.h"
#include "flatgrad/graph/formats/fg.h"
#include "flatgrad/graph/formats/gzip.h"
#include "flatgrad/graph/formats/onnx/reader.h"
#include "flatgrad/graph/formats/raw_tensor.h"
#include "flatgrad/graph/formats/samediff/samediff.h"
#include "flatgrad/graph/metadata.h"

namespace flatgrad {
namespace {

struct ModelFormat {
  absl::string_view name;
  bool (*recognises)(absl::string_view bytes);
  Graph (*read)(const SharedBytes& bytes, const std::string& folder);
  bool is_ours = false;
};

// Tried in order, so formats with a firm signature come first.
constexpr ModelFormat kModelFormats[] = {
    {".fg", LooksLikeFg, [](const auto& bytes, const auto&) { return ReadFg(bytes); }, true},
    {"its JSON form", LooksLikeFgJson,
     [](const auto& bytes, const auto&) { return ReadFgJson(bytes.view); }, true},
    {"SameDiff", LooksLikeSameDiff,
     [](const auto& bytes, const auto&) { return ReadSameDiff(bytes); }},
    {"ONNX", LooksLikeOnnx, ReadOnnx},
};

Graph ReadAnyFormat(const SharedBytes& bytes, const std::string& folder) {
  RefuseStandIns(bytes.view);
  std::vector<absl::string_view> names;
  for (const ModelFormat& format : kModelFormats) {
    names.push_back(format.name);
    if (!format.recognises(bytes.view)) continue;
    Graph graph = format.read(bytes, folder);
    if (!format.is_ours) graph.metadata[metadata::kImportedFrom] = std::string(format.name);
    return graph;
  }
  Require(!LooksLikeGzip(bytes.view), "it is compressed with gzip. If it is a model, unpack it.");
  const absl::string_view arrays = ArrayFormatOf(bytes.view);
  Require(arrays.empty(), "it looks like a file of arrays (", arrays,
          "), not a model. Arrays are fed to a model as its inputs.");
  Refuse("it is not a model in a format that flatgrad reads: ", absl::StrJoin(names, ", "), ".");
}

}  // namespace

absl::StatusOr<Graph> LoadGraph(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path();
  absl::StatusOr<Graph> graph =
      Guarded([&] { return ReadAnyFormat(MapFile(path), folder.empty() ? "." : folder); });
  if (!graph.ok()) return Within(path, graph.status());
  return graph;
}

absl::StatusOr<Graph> ReadGraph(const SharedBytes& bytes, const std::string& folder) {
  return Guarded([&] { return ReadAnyFormat(bytes, folder); });
}

absl::Status SaveGraph(const Graph& graph, const std::string& path) {
  const auto write = absl::EndsWithIgnoreCase(path, ".json") ? WriteFgJson : WriteFg;
  const auto produce = [&](ByteSink sink) { write(graph, sink); };
  return Within(path, Guarded([&] { WriteFileAtomically(path, produce); }));
}

}  // namespace flatgrad
