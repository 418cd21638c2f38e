// ONNX models. The mutator changes one field of the wire format, and mends the lengths around it.
#include <google/protobuf/descriptor.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/onnx_pb.h>

#include <map>

#include "io/files/raw_tensor.h"
#include "io/models/onnx/file/standard.h"
#include "io/models/onnx/reader.h"
#include "tests/fuzz/changes.h"
#include "tests/fuzz/harness.h"

namespace flatgrad::testing {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;

struct Field {
  uint64_t number = 0;
  absl::string_view whole;    // With its tag.
  absl::string_view payload;  // Empty unless it is a string, a message or a packed list.
};

// Removes the first field from `bytes`.
Field TakeField(absl::string_view& bytes) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  const uint32_t tag = stream.ReadTag();
  int length = 0;
  Require(Wire::GetTagWireType(tag) == Wire::WIRETYPE_LENGTH_DELIMITED
              ? stream.ReadVarintSizeAsInt(&length) && stream.Skip(length)
              : Wire::SkipField(&stream, tag),
          "it does not parse");
  const absl::string_view whole = bytes.substr(0, stream.CurrentPosition());
  bytes.remove_prefix(whole.size());
  return {tag >> 3, whole, whole.substr(whole.size() - length)};
}

std::string Varint(uint64_t value) {
  uint8_t bytes[10];
  return {bytes, google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes)};
}

std::string Delimited(uint64_t number, absl::string_view payload) {
  return absl::StrCat(Varint(number << 3 | 2), Varint(payload.size()), payload);
}

class FieldChanger {
 public:
  FieldChanger(Changes& changes, const std::string& model) : changes_(changes) {
    onnx::ModelProto parsed;
    Require(parsed.ParseFromString(model), "it does not parse");
    NoteNames(parsed.graph());
  }

  // Protobuf has bounded the depth of the recursion.
  std::string Message(absl::string_view bytes, const Descriptor& type) {
    std::vector<Field> fields;
    std::vector<size_t> lots;  // A large message has more in it to change.
    for (absl::string_view rest = bytes; !rest.empty();) {
      const Field& field = fields.emplace_back(TakeField(rest));
      const FieldDescriptor* known = type.FindFieldByNumber(static_cast<int>(field.number));
      const bool nests = known != nullptr && known->message_type() != nullptr;
      lots.insert(lots.end(), nests ? 1 + std::min<size_t>(field.whole.size(), 400) / 4 : 1,
                  fields.size() - 1);
    }
    if (fields.empty() || changes_.OneIn(16)) {
      const FieldDescriptor& added =
          *type.field(static_cast<int>(changes_.Below(type.field_count())));
      return absl::StrCat(bytes, changes_.OneIn(2) ? Remembered(added) : Changed({}, added));
    }
    const Field& field = fields[changes_.OneOf(lots)];
    const size_t at = field.whole.data() - bytes.data();
    const FieldDescriptor* known = type.FindFieldByNumber(static_cast<int>(field.number));
    return absl::StrCat(bytes.substr(0, at), Replacement(field, known),
                        bytes.substr(at + field.whole.size()));
  }

 private:
  // Fields from the models that came before, through which one model's parts reach another.
  static std::vector<std::string>& Memory(const FieldDescriptor& type) {
    static auto& memory = *new std::map<const FieldDescriptor*, std::vector<std::string>>;
    return memory[&type];
  }

  std::string Remembered(const FieldDescriptor& type) {
    return Memory(type).empty() ? "" : changes_.OneOf(Memory(type));
  }

  void NoteNames(const onnx::GraphProto& graph) {
    for (const onnx::NodeProto& node : graph.node()) {
      names_.insert(names_.end(), node.input().begin(), node.input().end());
      names_.insert(names_.end(), node.output().begin(), node.output().end());
      for (const auto& attribute : node.attribute()) NoteNames(attribute.g());
    }
  }

  std::string Replacement(const Field& field, const FieldDescriptor* type) {
    constexpr size_t kMostRemembered = 512;
    if (changes_.OneIn(32)) return "";
    if (changes_.OneIn(32)) return absl::StrCat(field.whole, field.whole);
    if (type == nullptr) return Delimited(field.number, changes_.Bytes(std::string(field.payload)));
    std::vector<std::string>& memory = Memory(*type);
    if (memory.size() < kMostRemembered) memory.emplace_back();
    (memory.back().empty() ? memory.back() : changes_.OneOf(memory)) = std::string(field.whole);
    return changes_.OneIn(type->message_type() ? 32 : 4) ? Remembered(*type)
                                                         : Changed(field, *type);
  }

  std::string Changed(const Field& field, const FieldDescriptor& type) {
    const uint64_t number = type.number();
    if (type.message_type() == onnx::TensorProto::descriptor()) {
      return Delimited(number, TensorMessage(field.payload));
    }
    if (type.message_type() == onnx::AttributeProto::descriptor() && changes_.OneIn(4)) {
      return Delimited(number, WithAnothersValue(field.payload, type));
    }
    if (type.message_type()) return Delimited(number, Message(field.payload, *type.message_type()));
    if (type.cpp_type() == FieldDescriptor::CPPTYPE_STRING || !field.payload.empty()) {
      return Delimited(number, Text(field.payload, type));
    }
    if (type.cpp_type() == FieldDescriptor::CPPTYPE_FLOAT) {
      return absl::StrCat(Varint(number << 3 | 5),
                          BytesOfScalar(static_cast<float>(changes_.Real(1))));
    }
    // The last byte is the whole of a small number. Types and opsets go up to about 25.
    const int64_t old = field.whole.empty() ? 0 : field.whole.back();
    return Varint(number << 3) +
           Varint(changes_.OneIn(4) ? changes_.Below(26) : changes_.Integer(old));
  }

  std::string Text(absl::string_view old, const FieldDescriptor& type) {
    static const std::vector<std::string> kOps = SupportedOnnxOps();
    if (type.name() == "op_type") {
      const std::string& op = changes_.OneOf(kOps);
      return op.substr(op.rfind('.') + 1);
    }
    const bool is_value = type.name() == "input" || type.name() == "output";
    return is_value || changes_.OneIn(4) ? changes_.OneOf(names_)
                                         : changes_.Bytes(std::string(old));
  }

  // An attribute keeps its name, and takes the type and the value of one that came before.
  std::string WithAnothersValue(absl::string_view old, const FieldDescriptor& type) {
    onnx::AttributeProto attribute;
    const std::string other = Remembered(type);
    if (other.empty() || !attribute.ParseFromString(std::string(old))) return std::string(old);
    absl::string_view unread = other;
    return absl::StrCat(TakeField(unread).payload,
                        Delimited(onnx::AttributeProto::kNameFieldNumber, attribute.name()));
  }

  // Mostly the raw elements follow a change of shape or type.
  std::string TensorMessage(absl::string_view old) {
    std::string bytes(old);
    if (changes_.OneIn(2)) bytes = Message(old, *onnx::TensorProto::descriptor());
    onnx::TensorProto tensor;
    if (changes_.OneIn(8) || !tensor.ParseFromString(bytes)) return bytes;
    tensor.set_raw_data(
        changes_.Elements(tensor.raw_data(), {importers::onnx_format::DTypeOf(tensor.data_type()),
                                              {tensor.dims().begin(), tensor.dims().end()}}));
    return tensor.SerializeAsString();
  }

  Changes& changes_;
  std::vector<std::string> names_ = {""};  // Of the model's values.
};

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  return Changes::Apply(data, size, most, seed, [](Changes& changes, const std::string& model) {
    return FieldChanger(changes, model).Message(model, *onnx::ModelProto::descriptor());
  });
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  Attempt([&] { Exercise(ReadOnnx(FileOf(data, size), /*folder=*/"")); });
  return 0;
}

}  // namespace flatgrad::testing
