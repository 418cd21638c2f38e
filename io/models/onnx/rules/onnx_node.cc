#include "io/models/onnx/rules/onnx_node.h"

#include "base/refusal.h"
#include "graph/metadata.h"

namespace flatgrad::importers::onnx_format {
namespace {

struct OnnxType {
  absl::string_view name;  // Those that we have are spelled as our dtypes.
  int bits;
};

// By their numbers in TensorProto.DataType.
constexpr OnnxType kTypes[] = {
    {"undefined", 0},      {"float32", 32},     {"uint8", 8},          {"int8", 8},
    {"uint16", 16},        {"int16", 16},       {"int32", 32},         {"int64", 64},
    {"string", 0},         {"bool", 8},         {"float16", 16},       {"float64", 64},
    {"uint32", 32},        {"uint64", 64},      {"complex64", 64},     {"complex128", 128},
    {"bfloat16", 16},      {"float8e4m3fn", 8}, {"float8e4m3fnuz", 8}, {"float8e5m2", 8},
    {"float8e5m2fnuz", 8}, {"uint4", 4},        {"int4", 4},           {"float4e2m1", 4},
    {"float8e8m0", 8},     {"uint2", 2},        {"int2", 2},           {"float6e2m3", 6},
    {"float6e3m2", 6}};

bool IsKnown(int64_t onnx_type) { return onnx_type >= 0 && onnx_type < std::ssize(kTypes); }

}  // namespace

void Unsupported(absl::string_view feature) {
  RefuseWith(absl::StatusCode::kUnimplemented, feature);
}

DType DTypeOf(int64_t onnx_type) {
  if (!IsKnown(onnx_type)) Unsupported(absl::StrCat("type ", onnx_type));
  const std::optional<DType> dtype = DTypeNamed(kTypes[onnx_type].name);
  if (!dtype) Unsupported(absl::StrCat("type ", kTypes[onnx_type].name));
  return *dtype;
}

int BitsOf(int64_t onnx_type) { return IsKnown(onnx_type) ? kTypes[onnx_type].bits : 0; }

std::string GraphDraft::FreshName(absl::string_view wanted) {
  std::string name(wanted);
  for (size_t suffix = taken_.size(); !taken_.insert(name).second; ++suffix) {
    name = absl::StrCat(wanted, "_", suffix);
  }
  text_allowance.Spend(name.size());
  if (flow.open_body != 0) flow.body_of[name] = flow.open_body;
  return name;
}

const std::string& GraphDraft::RandomKey() {
  if (random_key_.empty()) {
    random_key_ = builder.Constant(FreshName("random_key"), Tensor::Scalar(kInt64, 0));
    builder.SetMetadata(metadata::kRandomKey, random_key_);
  }
  return random_key_;
}

void OnnxNode::SetInput(size_t index, std::string value) {
  Require(!HasInput(index), "it has too many inputs for opset ", opset);
  if (inputs.size() <= index) inputs.resize(index + 1);
  inputs[index] = std::move(value);
}

std::optional<Attr> OnnxNode::Take(absl::string_view attr) {
  const Attr* found = attrs.Find(attr);
  if (found == nullptr) return std::nullopt;
  std::optional<Attr> value = *found;
  attrs.Erase(attr);
  return value;
}

Attr OnnxNode::Take(absl::string_view attr, Attr fallback) {
  return Take(attr).value_or(std::move(fallback));
}

Attr OnnxNode::TakeRequired(absl::string_view attr) {
  std::optional<Attr> value = Take(attr);
  if (!value) Refuse("attribute ", Quoted(attr), " is missing");
  return *std::move(value);
}

Tensor OnnxNode::TakeTensor(absl::string_view attr) {
  const auto found = tensors.find(attr);
  return found == tensors.end() ? Tensor() : tensors.extract(found).mapped();
}

void OnnxNode::Rename(absl::string_view attr, absl::string_view ours) {
  if (std::optional<Attr> value = Take(attr)) attrs.Set(ours, *std::move(value));
}

void OnnxNode::Default(absl::string_view attr, Attr value) {
  if (attrs.Find(attr) == nullptr) attrs.Set(attr, std::move(value));
}

void OnnxNode::RenameType(absl::string_view attr, absl::string_view ours) {
  if (const int64_t type = Take(attr, 0).AsInt()) attrs.Set(ours, DTypeOf(type));
}

std::string OnnxNode::Constant(absl::string_view role, Tensor data) {
  return draft.builder.Constant(draft.FreshName(absl::StrCat(outputs[0], ".", role)),
                                std::move(data));
}

std::string OnnxNode::Helper(absl::string_view helper_op, GraphBuilder::Names helper_inputs,
                             Attrs helper_attrs) {
  std::string output = draft.FreshName(absl::StrCat(outputs[0], ".", helper_op));
  draft.text_allowance.Spend(name.size());
  draft.builder.AddNode(helper_op, helper_inputs, {output}, std::move(helper_attrs), name);
  return output;
}

void OnnxNode::AddToGraph() {
  draft.text_allowance.Spend(name.size());
  using Views = absl::InlinedVector<absl::string_view, 8>;
  draft.builder.AddNode(op, Views(inputs.begin(), inputs.end()),
                        Views(outputs.begin(), outputs.end()), std::move(attrs), name);
}

Tensor IntsTensor(const Attr& list) {
  const Ints values = list.AsInts();
  return Tensor::FromInts({kInt64, {std::ssize(values)}}, values);
}

Tensor FloatsTensor(const Attr& list) {
  const std::vector<double> values = list.AsFloats();
  return Tensor::FromDoubles({kFloat32, {std::ssize(values)}}, values);
}

}  // namespace flatgrad::importers::onnx_format
