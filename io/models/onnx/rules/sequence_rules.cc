// Sequences and optionals, as our lists and a flag.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

Parts FirstInput(const OnnxNode& node) {
  Require(node.Has(0), "it has no input");
  return node.model.PartsOf(node[0]);
}

// The node's output is no more than another name for these.
void StandFor(OnnxNode& node, const Parts& parts) {
  if (parts.kind().IsTensor()) return node.Give({parts.value});
  node.model.parts[node.outputs[0].id] = parts;
  node.op = kNoTensor;
  node.inputs.clear();
}

// For ops that differ from ours only in that the first input, the output or both are sequences.
void TakesSequence(OnnxNode& node) {
  const Parts list = FirstInput(node);
  if (!list.shapes) Unsupported("an input that is no sequence");
  node.inputs[0] = list.value;
  node.inputs.insert(node.inputs.begin() + 1, list.shapes);
}

void GivesSequence(OnnxNode& node) {
  Require(node.outputs.size() == 1, "it has ", node.outputs.size(), " outputs, and not one");
  node.outputs = node.model.Declare(node.outputs[0], {.sequence = true}).Listed();
}

void EditsSequence(OnnxNode& node) {
  TakesSequence(node);
  GivesSequence(node);
}

void Identity(OnnxNode& node) {
  if (node.inputs.size() == 1) StandFor(node, FirstInput(node));
}

void Optional(OnnxNode& node) {
  const bool holds_sequence = node.Take("type", "") == Attr("sequence");
  Parts parts = node.Has(0) ? FirstInput(node) : node.EmptyList();
  if (!node.Has(0) && !holds_sequence) parts.shapes = {};
  parts.present = node.Flag(node.Has(0), "present");
  StandFor(node, parts);
}

void OptionalGetElement(OnnxNode& node) {
  Parts parts = FirstInput(node);
  if (parts.present) {
    parts.value = Apply("assert", {std::exchange(parts.present, {}), parts.value},
                        {{"message", "the optional is empty"}});
  }
  StandFor(node, parts);
}

Value OptionalHasElement(OnnxNode& node) {
  const Value present = node.Has(0) ? FirstInput(node).present : Value();
  return present ? present : node.Flag(node.Has(0), "present");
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

constexpr OnnxRule kRules[] = {
    {"ConcatFromSequence", "concat_list", ConcatFromSequence},
    {"Identity", "identity", Identity},
    {"Optional", "", Optional},
    {"OptionalGetElement", "", OptionalGetElement},
    {"OptionalHasElement", OptionalHasElement},
    {"SequenceAt", "read_list", TakesSequence},
    {"SequenceConstruct", "list_of", GivesSequence},
    {"SequenceEmpty", "create_list", SequenceEmpty},
    {"SequenceErase", "erase_list", EditsSequence},
    {"SequenceInsert", "insert_list", EditsSequence},
    {"SequenceLength", "size_list", TakesSequence},
    {"SplitToSequence", "split_list", SplitToSequence},
};

}  // namespace

RuleTable SequenceRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
