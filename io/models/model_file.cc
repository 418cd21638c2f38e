#include "io/models/model_file.h"

#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "graph/metadata.h"
#include "graph/trimming.h"
#include "io/archives/gzip.h"
#include "io/arrays/array_file.h"
#include "io/models/beside/configs.h"
#include "io/models/beside/text_configs.h"
#include "io/models/formats/formats.h"
#include "runtime/transform/signature/from_nodes.h"

namespace flatgrad {
namespace {

// A reader that a trimmed build leaves out is never named, and has no `recognises`.
constexpr auto kKeptFormats = [] {
  std::array kept = kModelFormats;
  for (ModelFormat& format : kept) {
    if (*format.part != 0 && !KeepsWord(format.part)) format = {format.name, format.part};
  }
  return kept;
}();

Graph ReadAnyFormat(const InputFile& file, const std::string& folder) {
  const SharedBytes bytes = file.in_memory() ? file.Read() : file.Head();
  RefuseStandIns(bytes.view);
  Require(absl::ClippedSubstr(bytes.view, 4, 4) != "ORTM",
          "it is in ONNX Runtime's own format, .ort. Use the .onnx file that it was made from.");
  std::vector<absl::string_view> names;
  std::vector<std::string> left_out;
  for (const ModelFormat& format : kKeptFormats) {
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
    if constexpr (Keeps("text")) DescribeText(graph, folder);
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
