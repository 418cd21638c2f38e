#include "io/models/onnx/file/parsed_model.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "base/memory.h"
#include "graph/node_limit.h"
#include "io/files/raw_tensor.h"
#include "io/models/onnx/file/standard.h"
#include "io/models/onnx/file/wire.h"

namespace flatgrad::importers::onnx_format {
namespace {

using onnx::TensorProto;

// All tensors together may take this much, and so many times the size of the model's files.
constexpr uint64_t kFreeTensorBytes = uint64_t{1} << 30;
constexpr uint64_t kTensorBytesPerFileByte = 4;

void RefuseTensors(uint64_t limit) {
  Refuse("the model's tensors expand to more than the limit of ", limit, " bytes");
}

// Before protobuf builds them.
void CheckNodesIn(const InputFile& bytes, uint64_t node_field) {
  size_t nodes = 0;
  const auto count = [&](const auto&) { CheckNodeCount(++nodes); };
  VisitFields(
      bytes, [&](absl::string_view fields) { VisitPayloads(fields, node_field, count); },
      [&](const LargeField& field) {
        if (field.number == node_field) count(field);
      });
}

// Each item of a typed list holds one element's bits, from its low end.
template <typename List>
Tensor FromList(const TensorType& type, const List& list) {
  if (list.size() != type.size()) {
    RefuseDamaged(ToString(type), " needs ", type.size(), " values, but holds ", list.size());
  }
  Tensor tensor = Tensor::Uninitialized(type);
  const int width = SizeOf(type.dtype);
  std::byte* next = tensor.mutable_data();
  for (auto item : list) {
    if (type.dtype == kBool) item = item != 0;
    std::memcpy(next, &item, width);
    next += width;
  }
  return tensor;
}

Tensor FromTypedList(const TensorType& type, const TensorProto& tensor) {
  switch (type.dtype) {
    case kFloat32:
      return FromList(type, tensor.float_data());
    case kFloat64:
      return FromList(type, tensor.double_data());
    case kInt64:
      return FromList(type, tensor.int64_data());
    case kUInt32:
    case kUInt64:
      return FromList(type, tensor.uint64_data());
    default:
      return FromList(type, tensor.int32_data());
  }
}

int64_t StoredBytes(const TensorProto& tensor) {
  const Shape shape(tensor.dims().begin(), tensor.dims().end());
  CheckShape(shape);
  return DivideRoundingUp(ElementCount(shape) * BitsOf(tensor.data_type()), 8);
}

uint64_t ParseCount(const onnx::StringStringEntryProto& entry) {
  uint64_t count = 0;
  Require(absl::SimpleAtoi(entry.value(), &count), "its external data's ", entry.key(), " is ",
          Quoted(entry.value()), ", which is no count of bytes");
  return count;
}

// Indices are flat positions [count], or coordinates [count, rank].
int64_t SparsePosition(const Tensor& indices, int64_t item, const Shape& shape) {
  const Shape bounds = indices.rank() == 1 ? Shape{ElementCount(shape)} : shape;
  int64_t position = 0;
  for (int64_t axis = 0; axis < std::ssize(bounds); ++axis) {
    const int64_t index = indices.IntAt(item * std::ssize(bounds) + axis);
    if (index < 0 || index >= bounds[axis]) {
      RefuseDamaged("sparse index ", index, " is outside shape ", ToString(shape));
    }
    position = position * bounds[axis] + index;
  }
  return position;
}

}  // namespace

ParsedModel::ParsedModel(const InputFile& file, std::string folder)
    : external_(std::move(folder)),
      tensor_allowance_(kFreeTensorBytes + kTensorBytesPerFileByte * file.size(), RefuseTensors),
      proto_(google::protobuf::Arena::Create<onnx::ModelProto>(&arena_)) {
  MergeExcept(*proto_, file, [&](const LargeField& field) {
    if (field.number == onnx::ModelProto::kFunctionsFieldNumber) {
      CheckNodesIn(field.payload, onnx::FunctionProto::kNodeFieldNumber);
    }
    if (field.number != onnx::ModelProto::kGraphFieldNumber) return false;
    ParseGraph(field.payload, *proto_->mutable_graph());
    return true;
  });
  if (!proto_->has_graph()) {
    RefuseDamaged("the ONNX model has no graph. It may be cut short; copy or export it again.");
  }
  // A fault shows again, under its tensor's name, when that is decoded.
  Guarded([&] { ReadInitializers(file.size()); }).IgnoreError();
}

// All at once, which is quicker, but no more than the files hold.
void ParsedModel::ReadInitializers(size_t file_bytes) {
  std::vector<const TensorProto*> tensors;
  std::vector<InputFile> parts;
  size_t bytes = 0;
  for (const TensorProto& tensor : proto_->graph().initializer()) {
    std::optional<InputFile> part = FindElsewhere(tensor);
    if (!part) continue;
    bytes += part->size();
    if (bytes > file_bytes + external_.opened_bytes()) break;
    tensors.push_back(&tensor);
    parts.push_back(*std::move(part));
  }
  std::vector<SharedBytes> read = InputFile::ReadElements(parts);
  for (size_t index = 0; index < read.size(); ++index)
    read_ahead_[tensors[index]] = std::move(read[index]);
}

void ParsedModel::ParseGraph(const InputFile& bytes, onnx::GraphProto& graph) {
  CheckNodesIn(bytes, onnx::GraphProto::kNodeFieldNumber);
  MergeExcept(graph, bytes, [&](const LargeField& field) {
    if (field.number == onnx::GraphProto::kInitializerFieldNumber) {
      ParseTensor(field.payload, *graph.add_initializer());
    } else if (field.number == onnx::GraphProto::kNodeFieldNumber) {
      ParseNode(field.payload, *graph.add_node());
    } else {
      return false;
    }
    return true;
  });
}

void ParsedModel::ParseNode(const InputFile& bytes, onnx::NodeProto& node) {
  MergeExcept(node, bytes, [&](const LargeField& outer) {
    if (outer.number != onnx::NodeProto::kAttributeFieldNumber) return false;
    onnx::AttributeProto& attribute = *node.add_attribute();
    MergeExcept(attribute, outer.payload, [&](const LargeField& field) {
      if (field.number != onnx::AttributeProto::kTFieldNumber) return false;
      ParseTensor(field.payload, *attribute.mutable_t());
      return true;
    });
    return true;
  });
}

void ParsedModel::ParseTensor(const InputFile& bytes, TensorProto& tensor) {
  MergeExcept(tensor, bytes, [&](const LargeField& field) {
    // A packed list of floats has the same bytes as raw data.
    const bool is_raw = field.number == TensorProto::kRawDataFieldNumber ||
                        (field.number == TensorProto::kFloatDataFieldNumber &&
                         tensor.data_type() == TensorProto::FLOAT);
    if (is_raw) left_in_place_[&tensor] = field.payload;
    return is_raw;
  });
}

InputFile ParsedModel::ExternalBytes(const TensorProto& tensor) {
  std::string location;
  uint64_t offset = 0;
  uint64_t length = 0;
  for (const onnx::StringStringEntryProto& entry : tensor.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = ParseCount(entry);
    if (entry.key() == "length") length = ParseCount(entry);
  }
  if (length == 0) length = StoredBytes(tensor);  // A file may leave it to the shape.
  return Locating(
      [&] { return "external data " + Quoted(location); },
      [&] {
        const size_t known = external_.opened_bytes();
        const InputFile& file = external_.File(location);
        tensor_allowance_.Grant(kTensorBytesPerFileByte * (external_.opened_bytes() - known));
        return RequirePart(file, offset, length, "the tensor");
      });
}

std::optional<InputFile> ParsedModel::FindElsewhere(const TensorProto& tensor) {
  if (tensor.data_location() == TensorProto::EXTERNAL) return ExternalBytes(tensor);
  const auto found = left_in_place_.find(&tensor);
  if (found == left_in_place_.end()) return std::nullopt;
  return found->second;
}

std::optional<SharedBytes> ParsedModel::BytesElsewhere(const TensorProto& tensor) {
  const std::optional<InputFile> elements = FindElsewhere(tensor);
  if (!elements) return std::nullopt;
  tensor_allowance_.Spend(elements->size());
  auto read = read_ahead_.extract(&tensor);
  return read ? std::move(read.mapped()) : elements->ReadElements();
}

Tensor ParsedModel::Decode(const TensorProto& tensor) {
  return DecodeAs({DTypeOf(tensor.data_type()), {tensor.dims().begin(), tensor.dims().end()}},
                  tensor);
}

Tensor ParsedModel::DecodePacked(const TensorProto& tensor) {
  return DecodeAs({kUInt8, {StoredBytes(tensor)}}, tensor);
}

Tensor ParsedModel::DecodeAs(const TensorType& type, const TensorProto& tensor) {
  CheckShape(type.shape);
  Require(!tensor.has_segment(), "it is stored in segments, which flatgrad does not read");
  if (const std::optional<SharedBytes> bytes = BytesElsewhere(tensor)) {
    return TensorFromBytes(type, *bytes);
  }
  if (tensor.raw_data().empty()) return FromTypedList(type, tensor);
  return TensorFromBytes(type, {tensor.raw_data()}).Clone();
}

Tensor ParsedModel::Decode(const onnx::SparseTensorProto& sparse) {
  const Tensor values = Decode(sparse.values());
  const Shape shape(sparse.dims().begin(), sparse.dims().end());
  CheckShape(shape);
  tensor_allowance_.Spend(ElementCount(shape) * SizeOf(values.dtype()));
  Tensor dense = Tensor::Zeros({values.dtype(), shape});
  if (values.size() == 0) return dense;
  const Tensor indices = Decode(sparse.indices());
  if (indices.shape() != Shape{values.size()} &&
      indices.shape() != Shape{values.size(), std::ssize(shape)}) {
    RefuseDamaged("sparse indices ", ToString(indices.type()), " do not fit ", values.size(),
                  " values in shape ", ToString(shape));
  }
  const int width = SizeOf(values.dtype());
  for (int64_t item = 0; item < values.size(); ++item) {
    std::memcpy(dense.mutable_data() + SparsePosition(indices, item, shape) * width,
                values.data() + item * width, width);
  }
  return dense;
}

}  // namespace flatgrad::importers::onnx_format
