#include "io/models/onnx/writing/stream_model.h"

#include <climits>
#include <filesystem>
#include <vector>

#include "base/memory.h"
#include "io/files/paths.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/file/wire.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::TensorProto;
namespace fs = std::filesystem;
using Pieces = std::vector<SharedBytes>;

void AddField(int number, const Pieces& payload, Pieces& fields) {
  size_t size = 0;
  for (const SharedBytes& piece : payload) size += piece.view.size();
  fields.push_back(SharedBytes::Own(FieldHead(number, size)));
  fields.insert(fields.end(), payload.begin(), payload.end());
}

// The message, which lacks that field, with one for each payload in the place of its number.
Pieces With(const google::protobuf::MessageLite& message, int number,
            const std::vector<Pieces>& payloads) {
  const SharedBytes rest = SharedBytes::Own(message.SerializeAsString());
  const size_t place = BytesBeforeField(rest.view, number);
  Pieces pieces = {rest.Part(0, place)};
  for (const Pieces& payload : payloads) AddField(number, payload, pieces);
  pieces.push_back(rest.Part(place));
  return pieces;
}

// With that data the model must stay under 2 GiB.
void StreamModel(onnx::ModelProto& model, RawData raw_data, ByteSink sink) {
  onnx::GraphProto& graph = *model.mutable_graph();
  std::vector<Pieces> initializers;
  for (onnx::TensorProto& tensor : *graph.mutable_initializer()) {
    std::vector<Pieces> elements;
    if (auto found = raw_data.extract(&tensor)) elements = {{found.mapped()}};
    initializers.push_back(With(tensor, onnx::TensorProto::kRawDataFieldNumber, elements));
  }
  // The few that lie in nodes or subgraphs are copied.
  for (const auto& [tensor, bytes] : raw_data)
    tensor->set_raw_data(bytes.view.data(), bytes.view.size());
  graph.clear_initializer();
  const Pieces whole_graph = With(graph, onnx::GraphProto::kInitializerFieldNumber, initializers);
  model.clear_graph();

  constexpr size_t kLeastWritten = size_t{1} << 16;  // Smaller pieces share a system call.
  std::string gathered;
  for (const SharedBytes& piece : With(model, onnx::ModelProto::kGraphFieldNumber, {whole_graph})) {
    const bool is_large = piece.view.size() >= kLeastWritten;
    if (!is_large) gathered.append(piece.view.data(), piece.view.size());
    if (is_large || gathered.size() >= kLeastWritten) sink(std::exchange(gathered, {}));
    if (is_large) sink(piece.view);
  }
  sink(gathered);
}

void SetExternal(TensorProto& tensor, const std::string& location, int64_t offset, size_t length) {
  tensor.set_data_location(TensorProto::EXTERNAL);
  for (const auto& [key, value] :
       {std::pair("location", location), std::pair("offset", absl::StrCat(offset)),
        std::pair("length", absl::StrCat(length))}) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

// Takes a name that is free, so that the model being replaced keeps its data until it is.
std::string WriteExternalData(onnx::ModelProto& model, const RawData& elements,
                              const std::string& model_path, Privacy privacy) {
  std::string path = model_path + ".data";
  for (int attempt = 2; Exists(path); ++attempt) {
    path = absl::StrCat(model_path, ".", attempt, ".data");
  }
  WriteFile(path, {privacy, /*only_if_free=*/true}, [&](ByteSink sink) {
    constexpr int64_t kPageBytes = 4096;  // ONNX asks for offsets that can be mapped.
    int64_t offset = 0;
    for (TensorProto* tensor : AllTensors(model)) {
      const auto found = elements.find(tensor);
      if (found == elements.end()) continue;
      const absl::string_view bytes = found->second.view;
      if (std::ssize(bytes) < kPageBytes) {  // Shape inference reads only what is inside.
        tensor->set_raw_data(bytes.data(), bytes.size());
        continue;
      }
      SetExternal(*tensor, fs::path(path).filename(), offset, bytes.size());
      const int64_t padded = RoundUp(std::ssize(bytes), kPageBytes);
      sink(bytes);
      sink(std::string(padded - bytes.size(), '\0'));
      offset += padded;
    }
  });
  return path;
}

}  // namespace

void SaveOnnxFile(onnx::ModelProto& model, const RawData& elements, const std::string& path,
                  const WriteOptions& options) {
  const auto write = [&](const RawData& inside) {
    Require(model.ByteSizeLong() < INT_MAX, "the model is over protobuf's limit of 2 GiB");
    WriteFile(path, options, [&](ByteSink sink) { StreamModel(model, inside, sink); });
  };
  constexpr size_t kFieldBytes = 32;  // The most that a tag and the lengths around it can add.
  size_t total = model.ByteSizeLong();
  for (const auto& [tensor, bytes] : elements) total += bytes.view.size() + kFieldBytes;
  for (const auto& [tensor, bytes] : elements) ClearElements(*tensor);
  if (total < INT_MAX) return write(elements);
  const std::string data_path = WriteExternalData(model, elements, path, options.privacy);
  const absl::Status status = Guarded([&] { write({}); });
  std::error_code ignored;
  if (!status.ok()) fs::remove(data_path, ignored);
  OrRefuse(status);
}

}  // namespace flatgrad::importers::onnx_format
