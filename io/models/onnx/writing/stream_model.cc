#include "io/models/onnx/writing/stream_model.h"

#include <google/protobuf/io/coded_stream.h>

#include <vector>

#include "io/models/onnx/file/parsed_model.h"

namespace flatgrad::importers::onnx_format {
namespace {

using google::protobuf::io::CodedOutputStream;
using Pieces = std::vector<SharedBytes>;

void AddField(int number, const Pieces& payload, Pieces& fields) {
  constexpr int kDelimited = 2;
  size_t size = 0;
  for (const SharedBytes& piece : payload) size += piece.view.size();
  uint8_t head[20];
  uint8_t* end = CodedOutputStream::WriteTagToArray(number << 3 | kDelimited, head);
  end = CodedOutputStream::WriteVarint64ToArray(size, end);
  fields.push_back(SharedBytes::Own({head, end}));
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

}  // namespace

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

}  // namespace flatgrad::importers::onnx_format
