#include "io/models/onnx/file/messages.h"

#include "base/refusal.h"
#include "io/models/onnx/file/written.h"

namespace flatgrad::importers::onnx_format {

using onnx::TensorProto;

std::vector<onnx::GraphProto*> AllGraphs(onnx::ModelProto& model) {
  std::vector<onnx::GraphProto*> graphs = {model.mutable_graph()};
  const auto add_inside = [&](onnx::NodeProto& node) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) graphs.push_back(attribute.mutable_g());
    }
  };
  for (auto& function : *model.mutable_functions()) {
    std::ranges::for_each(*function.mutable_node(), add_inside);
  }
  // The list grows on the way.
  for (size_t index = 0; index < graphs.size(); ++index) {
    std::ranges::for_each(*graphs[index]->mutable_node(), add_inside);
  }
  return graphs;
}

std::vector<TensorProto*> AllTensors(onnx::ModelProto& model) {
  std::vector<TensorProto*> tensors;
  const auto add_sparse = [&](onnx::SparseTensorProto& sparse) {
    if (sparse.has_values()) tensors.push_back(sparse.mutable_values());
    if (sparse.has_indices()) tensors.push_back(sparse.mutable_indices());
  };
  const auto add_node = [&](onnx::NodeProto& node) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
      if (attribute.has_sparse_tensor()) add_sparse(*attribute.mutable_sparse_tensor());
    }
  };
  for (auto& function : *model.mutable_functions()) {
    std::ranges::for_each(*function.mutable_node(), add_node);
  }
  for (onnx::GraphProto* graph : AllGraphs(model)) {
    for (TensorProto& tensor : *graph->mutable_initializer()) tensors.push_back(&tensor);
    std::ranges::for_each(*graph->mutable_sparse_initializer(), add_sparse);
    std::ranges::for_each(*graph->mutable_node(), add_node);
  }
  return tensors;
}

void ReserveNames(const onnx::GraphProto& graph, Graph& names) {
  for (const auto& input : graph.input()) names.Intern(input.name());
  ForEachInitializer(graph, [&](const std::string& name, auto&) { names.Intern(name); });
  for (const onnx::NodeProto& node : graph.node()) {
    for (const std::string& output : node.output()) names.Intern(output);
  }
}

ValueId AddUnusedName(Graph& names, absl::string_view wanted) {
  const ValueId fresh = names.value_count();
  std::string name(wanted);
  for (int64_t suffix = fresh; name.empty() || names.Intern(name) != fresh; ++suffix) {
    name = absl::StrCat(wanted, "_", suffix);
  }
  return fresh;
}

void SetType(const TensorType& type, TensorProto& tensor) {
  tensor.set_data_type(NumberOf(type.dtype));
  tensor.mutable_dims()->Assign(type.shape.begin(), type.shape.end());
}

void ListAsInput(const onnx::TensorProto& tensor, onnx::GraphProto& graph) {
  onnx::ValueInfoProto& input = *graph.add_input();
  input.set_name(tensor.name());
  onnx::TypeProto::Tensor& type = *input.mutable_type()->mutable_tensor_type();
  type.set_elem_type(tensor.data_type());
  onnx::TensorShapeProto& shape = *type.mutable_shape();
  for (const int64_t size : tensor.dims()) shape.add_dim()->set_dim_value(size);
}

TensorProto& DeclareInitializer(const std::string& name, const TensorType& type,
                                onnx::ModelProto& model) {
  TensorProto& tensor = *model.mutable_graph()->add_initializer();
  tensor.set_name(name);
  SetType(type, tensor);
  if (model.ir_version() < 4) ListAsInput(tensor, *model.mutable_graph());
  return tensor;
}

void SetAttribute(const std::string& name, const Attr& value, onnx::NodeProto& node) {
  using onnx::AttributeProto;
  AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  switch (value.type()) {
    case AttrType::kFloat:
      attribute.set_f(static_cast<float>(value.AsFloat()));
      return attribute.set_type(AttributeProto::FLOAT);
    case AttrType::kString:
      attribute.set_s(value.AsString());
      return attribute.set_type(AttributeProto::STRING);
    case AttrType::kInts:
      for (const int64_t each : value.AsInts()) attribute.add_ints(each);
      return attribute.set_type(AttributeProto::INTS);
    case AttrType::kStrings:
      for (const std::string& each : value.AsStrings()) attribute.add_strings(each);
      return attribute.set_type(AttributeProto::STRINGS);
    default:
      attribute.set_i(value.AsInt());
      return attribute.set_type(AttributeProto::INT);
  }
}

void ClearElements(TensorProto& tensor) {
  tensor.clear_raw_data();
  tensor.clear_float_data();
  tensor.clear_double_data();
  tensor.clear_int32_data();
  tensor.clear_int64_data();
  tensor.clear_uint64_data();
  tensor.clear_external_data();
  tensor.clear_data_location();
}

}  // namespace flatgrad::importers::onnx_format
