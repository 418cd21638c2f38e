#include "io/models/onnx/rules/onnx_node.h"

#include "io/models/onnx/file/messages.h"

namespace flatgrad::importers::onnx_format {

Values Parts::Listed() const {
  Values listed = {value};
  if (shapes) listed.push_back(shapes);
  if (present) listed.push_back(present);
  return listed;
}

Parts OnnxDraft::PartsOf(Value whole) const {
  const auto found = parts.find(whole.id);
  return found == parts.end() ? Parts{whole} : found->second;
}

Parts OnnxDraft::Declare(Value whole, Kind kind) {
  if (kind.IsTensor()) return {whole};
  const std::string name = whole.name();
  Parts fresh = {Fresh(name + (kind.sequence ? ".items" : ".value"))};
  if (kind.sequence) fresh.shapes = Fresh(name + ".shapes");
  if (kind.optional) fresh.present = Fresh(name + ".present");
  AddNode({.op = kNoTensor, .outputs = {whole.id}});
  return parts[whole.id] = fresh;
}

ValueId OnnxDraft::AddUnique(absl::string_view wanted) { return AddUnusedName(graph, wanted); }

void OnnxNode::SetInput(size_t index, Value value) {
  Require(!Has(index), "it has too many inputs for opset ", opset);
  if (inputs.size() <= index) inputs.resize(index + 1, draft.Named(""));
  inputs[index] = value;
}

void OnnxNode::RenameType(absl::string_view attr, absl::string_view ours) {
  if (const int64_t type = Take(attr, 0).AsInt()) attrs.Set(ours, DTypeOf(type));
}

Parts OnnxNode::EmptyList() {
  return {Constant(Tensor::Zeros({kFloat32, {0}}), "items"),
          Constant(Tensor::Zeros({kInt64, {0, 1}}), "shapes")};
}

void RequireAtMost(OnnxNode& node, size_t inputs, size_t outputs) {
  for (size_t index = inputs; index < node.inputs.size(); ++index) {
    if (node.Has(index)) Unsupported("input ", index);
  }
  for (size_t index = outputs; index < node.outputs.size(); ++index) {
    if (node.outputs[index]) Unsupported("output ", index);
  }
  node.inputs.resize(std::min(inputs, node.inputs.size()));
  node.outputs.resize(std::min(outputs, node.outputs.size()));
}

void RequireOff(OnnxNode& node, std::initializer_list<const char*> attrs) {
  for (const char* attr : attrs) {
    if (node.Take(attr, 0).AsInt() > 0) Unsupported("attribute ", attr);
  }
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
