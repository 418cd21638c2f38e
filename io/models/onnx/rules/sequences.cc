#include "io/models/onnx/rules/sequences.h"

#include "base/refusal.h"

namespace flatgrad::importers::onnx_format {
namespace {

const Parts kSequence = {.value = "items", .shapes = "shapes"};

Parts FirstInput(const OnnxNode& node) {
  Require(node.HasInput(0), "it has no input");
  return PartsOf(node.draft, node.inputs[0]);
}

// The node's output is no more than another name for these.
void StandFor(OnnxNode& node, const Parts& parts) {
  if (Listed(parts).size() == 1) {
    node.op = "identity";
    node.inputs = {parts.value};
    return;
  }
  node.draft.flow.parts[node.outputs[0]] = parts;
  node.op = std::string(kNoTensor);
  node.inputs.clear();
}

}  // namespace

Parts PartsOf(const GraphDraft& draft, const std::string& name) {
  const auto found = draft.flow.parts.find(name);
  return found == draft.flow.parts.end() ? Parts{name} : found->second;
}

NameList Listed(const Parts& parts) {
  NameList names = {parts.value};
  if (!parts.shapes.empty()) names.push_back(parts.shapes);
  if (!parts.present.empty()) names.push_back(parts.present);
  return names;
}

Parts Declare(GraphDraft& draft, const std::string& name, const Parts& like) {
  if (Listed(like).size() == 1) return {name};
  Parts parts = {draft.FreshName(name + (like.shapes.empty() ? ".value" : ".items"))};
  if (!like.shapes.empty()) parts.shapes = draft.FreshName(name + ".shapes");
  if (!like.present.empty()) parts.present = draft.FreshName(name + ".present");
  draft.builder.AddNode(kNoTensor, {}, {name});
  return draft.flow.parts[name] = parts;
}

Parts EmptyList(OnnxNode& node, DType dtype) {
  return {node.Constant("items", Tensor::Zeros({dtype, {0}})),
          node.Constant("shapes", Tensor::Zeros({kInt64, {0, 1}}))};
}

Parts Widened(OnnxNode& node, Parts parts, const Parts& like) {
  if (parts.shapes.empty() && !like.shapes.empty()) parts.shapes = EmptyList(node).shapes;
  if (parts.present.empty() && !like.present.empty()) {
    parts.present = node.Constant("present", Tensor::Scalar(kBool, 1));
  }
  if (Listed(parts).size() > Listed(like).size()) Unsupported("a value that changes its kind");
  return parts;
}

void Identity(OnnxNode& node) {
  if (node.inputs.size() == 1) StandFor(node, FirstInput(node));
}

void Optional(OnnxNode& node) {
  const bool holds_sequence = node.Take("type", "") == Attr("sequence");
  Parts parts = node.HasInput(0) ? FirstInput(node) : EmptyList(node);
  if (!node.HasInput(0) && !holds_sequence) parts.shapes.clear();
  parts.present = node.Constant("present", Tensor::Scalar(kBool, node.HasInput(0) ? 1 : 0));
  StandFor(node, parts);
}

void OptionalGetElement(OnnxNode& node) {
  Parts parts = FirstInput(node);
  if (!parts.present.empty()) {
    parts.value = node.Helper("assert", {std::exchange(parts.present, ""), parts.value},
                              {{"message", "the optional is empty"}});
  }
  StandFor(node, parts);
}

void OptionalHasElement(OnnxNode& node) {
  std::string present = node.HasInput(0) ? FirstInput(node).present : "";
  if (present.empty()) {
    present = node.Constant("present", Tensor::Scalar(kBool, node.HasInput(0) ? 1 : 0));
  }
  StandFor(node, {present});
}

void ConcatFromSequence(OnnxNode& node) {
  node.attrs.Set("axis", node.TakeRequired("axis"));
  if (node.Take("new_axis", 0).AsBool()) node.op = "stack_list";
  TakesSequence(node);
}

void SequenceEmpty(OnnxNode& node) {
  node.RenameType("dtype", "dtype");
  GivesSequence(node);
}

// The standard ignores keepdims once a size is given, but PyTorch writes `unbind` with both.
void SplitToSequence(OnnxNode& node) {
  node.Rename("keepdims", "keep_dims");
  GivesSequence(node);
}

void TakesSequence(OnnxNode& node) {
  const Parts list = FirstInput(node);
  if (list.shapes.empty()) Unsupported("an input that is no sequence");
  node.inputs[0] = list.value;
  node.inputs.insert(node.inputs.begin() + 1, list.shapes);
}

void GivesSequence(OnnxNode& node) {
  Require(node.outputs.size() == 1, "it has ", node.outputs.size(), " outputs, and not one");
  node.outputs = Listed(Declare(node.draft, node.outputs[0], kSequence));
}

void EditsSequence(OnnxNode& node) {
  TakesSequence(node);
  GivesSequence(node);
}

}  // namespace flatgrad::importers::onnx_format
