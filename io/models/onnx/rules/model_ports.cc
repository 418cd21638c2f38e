#include "io/models/onnx/rules/model_ports.h"

#include <algorithm>

namespace flatgrad::importers::onnx_format {
namespace {

absl::string_view KindOf(const onnx::TypeProto& type) {
  if (type.has_sequence_type()) return "sequence of sequences";
  if (type.has_optional_type()) return "optional inside another type";
  if (type.has_map_type()) return "map";
  return type.has_sparse_tensor_type() ? "sparse tensor" : "opaque";
}

bool HoldsStrings(const onnx::ValueInfoProto& value) {
  return value.type().tensor_type().elem_type() == onnx::TensorProto::STRING;
}

// An output that only passes a list on shares its parts, which have another's name.
void AddPart(Value part, const std::string& name, OnnxDraft& draft) {
  const ValueId output = name == part.name() ? part.id : draft.Fresh(name).id;
  if (output != part.id) draft.AddNode({"", "identity", {part.id}, {output}});
  draft.graph.outputs.push_back(output);
}

}  // namespace

std::optional<Shape> DeclaredShape(const onnx::TypeProto::Tensor& type) {
  if (!type.has_shape()) return std::nullopt;
  Shape shape;
  for (const auto& dim : type.shape().dim()) {
    shape.push_back(dim.has_dim_value() && dim.dim_value() >= 0 ? dim.dim_value() : kAnySize);
  }
  return shape;
}

void AddModelInput(const onnx::ValueInfoProto& input, OnnxDraft& draft) {
  const onnx::TypeProto* type = &input.type();
  Kind kind = {.optional = type->has_optional_type()};
  if (kind.optional) type = &type->optional_type().elem_type();
  kind.sequence = type->has_sequence_type();
  if (kind.sequence) type = &type->sequence_type().elem_type();
  if (!type->has_tensor_type() && type->value_case() != onnx::TypeProto::VALUE_NOT_SET) {
    Unsupported("type ", KindOf(*type));
  }
  std::optional<DType> dtype;
  if (const int number = type->tensor_type().elem_type()) dtype = DTypeOf(number);
  const Parts parts = draft.Declare(draft.Named(input.name()), kind);
  if (!kind.sequence) {
    draft.AddInput(parts.value, dtype, DeclaredShape(type->tensor_type()));
  } else {
    draft.AddInput(parts.value, dtype, Shape{kAnySize});
    draft.AddInput(parts.shapes, kInt64, Shape{kAnySize, kAnySize});
  }
  if (kind.optional) draft.AddInput(parts.present, kBool, Shape());
}

void AddModelOutputs(const onnx::GraphProto& graph, OnnxDraft& draft) {
  const bool only_strings = std::ranges::all_of(graph.output(), HoldsStrings);
  for (const onnx::ValueInfoProto& output : graph.output()) {
    if (HoldsStrings(output) && !only_strings) continue;
    const Parts parts = draft.PartsOf(draft.Named(output.name()));
    const char* const suffix = parts.shapes ? ".items" : parts.present ? ".value" : "";
    AddPart(parts.value, output.name() + suffix, draft);
    if (parts.shapes) AddPart(parts.shapes, output.name() + ".shapes", draft);
    if (parts.present) AddPart(parts.present, output.name() + ".present", draft);
  }
}

}  // namespace flatgrad::importers::onnx_format
