#include "io/models/onnx/file/properties.h"

#include "io/models/onnx/file/wire.h"

namespace flatgrad::importers::onnx_format {
namespace {

constexpr int kGraphField = 16;
constexpr int kNodeField = 9;
constexpr int kValueField = 4;

Properties Read(const google::protobuf::MessageLite& message, int field) {
  Properties properties;
  for (const std::string& bytes : Payloads(message, field)) {
    onnx::StringStringEntryProto entry;
    MergeInto(entry, bytes);
    properties[entry.key()] = std::move(*entry.mutable_value());
  }
  return properties;
}

}  // namespace

Properties PropertiesOf(const onnx::GraphProto& graph) { return Read(graph, kGraphField); }
Properties PropertiesOf(const onnx::NodeProto& node) { return Read(node, kNodeField); }
Properties PropertiesOf(const onnx::ValueInfoProto& value) { return Read(value, kValueField); }

void AddProperty(onnx::NodeProto& node, const std::string& key, const std::string& value) {
  onnx::StringStringEntryProto entry;
  entry.set_key(key);
  entry.set_value(value);
  MergeInto(node, FieldHead(kNodeField, entry.ByteSizeLong()) + entry.SerializeAsString());
}

}  // namespace flatgrad::importers::onnx_format
