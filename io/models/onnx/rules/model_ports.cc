#include "io/models/onnx/rules/model_ports.h"

#include <algorithm>

#include "io/models/onnx/rules/sequences.h"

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
void AddPart(const std::string& part, std::string name, GraphDraft& draft) {
  if (name != part) {
    name = draft.FreshName(name);
    draft.builder.AddNode("identity", {part}, {name});
  }
  draft.builder.Output(name);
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

void AddModelInput(const onnx::ValueInfoProto& input, GraphDraft& draft) {
  const onnx::TypeProto* type = &input.type();
  Parts kind;
  if (type->has_optional_type()) {
    kind.present = "present";
    type = &type->optional_type().elem_type();
  }
  if (type->has_sequence_type()) {
    kind.shapes = "shapes";
    type = &type->sequence_type().elem_type();
  }
  if (!type->has_tensor_type() && type->value_case() != onnx::TypeProto::VALUE_NOT_SET) {
    Unsupported(absl::StrCat("type ", KindOf(*type)));
  }
  std::optional<DType> dtype;
  if (const int number = type->tensor_type().elem_type()) dtype = DTypeOf(number);
  const Parts parts = Declare(draft, input.name(), kind);
  if (parts.shapes.empty()) {
    draft.builder.Input(parts.value, dtype, DeclaredShape(type->tensor_type()));
  } else {
    draft.builder.Input(parts.value, dtype, Shape{kAnySize});
    draft.builder.Input(parts.shapes, kInt64, Shape{kAnySize, kAnySize});
  }
  if (!parts.present.empty()) draft.builder.Input(parts.present, kBool, Shape());
}

void AddModelOutputs(const onnx::GraphProto& graph, GraphDraft& draft) {
  const bool only_strings = std::ranges::all_of(graph.output(), HoldsStrings);
  for (const onnx::ValueInfoProto& output : graph.output()) {
    if (HoldsStrings(output) && !only_strings) continue;
    const Parts parts = PartsOf(draft, output.name());
    if (Listed(parts).size() == 1) {
      draft.builder.Output(output.name());
      continue;
    }
    AddPart(parts.value, output.name() + (parts.shapes.empty() ? ".value" : ".items"), draft);
    if (!parts.shapes.empty()) AddPart(parts.shapes, output.name() + ".shapes", draft);
    if (!parts.present.empty()) AddPart(parts.present, output.name() + ".present", draft);
  }
}

}  // namespace flatgrad::importers::onnx_format
