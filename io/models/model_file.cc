#include "io/models/model_file.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "graph/metadata.h"
#include "graph/trimming.h"
#include "io/archives/gzip.h"
#include "io/arrays/array_file.h"
#include "io/files/input_file.h"
#include "io/files/raw_tensor.h"
#include "io/models/beside/describe_ports.h"
#include "io/models/beside/published.h"
#include "io/models/fg/fg.h"
#include "io/models/onnx/reader.h"
#include "io/models/samediff/samediff.h"
#include "runtime/transform/signature/from_nodes.h"

namespace flatgrad {
namespace {

struct ModelFormat {
  absl::string_view name;
  const char* part;                             // Its word in a trimmed build.
  bool (*recognises)(absl::string_view bytes);  // Null if it was left out.
  Graph (*read)(const InputFile& file, const std::string& folder);
  bool is_ours = false;
};

constexpr ModelFormat IfKept(ModelFormat format) {
  return Keeps(format.part) ? format : ModelFormat{format.name, format.part};
}

// Tried in order, so formats with a firm signature come first.
constexpr ModelFormat kModelFormats[] = {
    {".fg", "", LooksLikeFg, [](const auto& file, const auto&) { return ReadFg(file.Read()); },
     true},
    IfKept({"its JSON form", "json", LooksLikeFgJson,
            [](const auto& file, const auto&) {
              CheckJsonSize(file.size());
              return ReadFgJson(file.Read().view);
            },
            true}),
    IfKept({"SameDiff", "samediff", LooksLikeSameDiff,
            [](const auto& file, const auto&) { return ReadSameDiff(file.Read()); }}),
    IfKept({"ONNX", "onnx", LooksLikeOnnx, ReadOnnx}),
};

Graph ReadAnyFormat(const InputFile& file, const std::string& folder) {
  const SharedBytes bytes = file.in_memory() ? file.Read() : file.Head();
  RefuseStandIns(bytes.view);
  std::vector<absl::string_view> names;
  std::vector<std::string> left_out;
  for (const ModelFormat& format : kModelFormats) {
    if (format.recognises == nullptr) {
      left_out.push_back(Quoted(format.part));
      continue;
    }
    names.push_back(format.name);
    if (!format.recognises(bytes.view)) continue;
    Graph graph = format.read(file, folder);
    if (!format.is_ours) graph.metadata[metadata::kImportedFrom] = std::string(format.name);
    if constexpr (Keeps("data")) {
      DescribePorts(graph, folder);
    } else {
      DescribeFromNodes(graph);
    }
    return graph;
  }
  if constexpr (Keeps("arrays")) {
    Require(!LooksLikeGzip(bytes.view), "it is compressed with gzip. If it is a model, unpack it.");
    const absl::string_view arrays = ArrayFormatOf(bytes.view);
    Require(arrays.empty(), "it looks like a file of arrays (", arrays,
            "), not a model. Arrays are fed to a model as its inputs.");
  }
  // A FlatBuffer may keep its layout anywhere, and JSON may start with any amount of space.
  if (!file.in_memory()) return ReadAnyFormat(file.Read(), folder);
  Refuse("it is not a model in a format that flatgrad reads: ", absl::StrJoin(names, ", "), ".",
         left_out.empty() ? ""
                          : absl::StrCat(" This build is trimmed. To get another reader back, add ",
                                         absl::StrJoin(left_out, " or "),
                                         " to the CMake option FLATGRAD_KEEP."));
}

}  // namespace

absl::StatusOr<Graph> LoadGraph(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  const std::string folder = parent.empty() ? "." : parent;
  absl::StatusOr<Graph> graph = Guarded([&] {
    Graph read = ReadAnyFormat(InputFile::Open(path), folder);
    if constexpr (Keeps("data")) ReadPublishedPictures(folder, read);
    return read;
  });
  if (!graph.ok()) return Within(path, graph.status());
  return graph;
}

absl::StatusOr<Graph> ReadGraph(const SharedBytes& bytes, const std::string& folder) {
  return Guarded([&] { return ReadAnyFormat(bytes, folder); });
}

absl::Status SaveGraph(const Graph& graph, const std::string& path, const WriteOptions& options) {
  const auto produce = [&](ByteSink sink) {
    if (!absl::EndsWithIgnoreCase(path, ".json")) return WriteFg(graph, sink);
    if constexpr (!Keeps("json")) RefuseLeftOut("the JSON form", "json");
    WriteFgJson(graph, sink);
  };
  return Within(path, Guarded([&] { WriteFile(path, options, produce); }));
}

}  // namespace flatgrad
