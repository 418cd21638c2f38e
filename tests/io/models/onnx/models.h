// Builds small ONNX models for tests.
#pragma once

#include <onnx/onnx_pb.h>

#include <string>
#include <vector>

#include "io/models/model_file.h"
#include "tests/fuzz/seeds.h"
#include "tests/graph/helpers.h"

namespace flatgrad {

using onnx::TensorProto;
using Names = std::vector<std::string>;

inline onnx::ModelProto NewModel(int opset = 21) {
  onnx::ModelProto model;
  model.set_ir_version(10);
  model.add_opset_import()->set_version(opset);
  onnx::OperatorSetIdProto& ml = *model.add_opset_import();
  ml.set_domain("ai.onnx.ml");
  ml.set_version(3);
  model.mutable_graph()->set_name("test");
  return model;
}

// A size of -1 is a free dimension.
inline void Declare(onnx::ValueInfoProto& value, const std::string& name, const Shape& shape,
                    int type = TensorProto::FLOAT) {
  value.set_name(name);
  onnx::TypeProto::Tensor& tensor = *value.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(type);
  onnx::TensorShapeProto& sizes = *tensor.mutable_shape();
  for (const int64_t size : shape) {
    size < 0 ? sizes.add_dim()->set_dim_param("n") : sizes.add_dim()->set_dim_value(size);
  }
}

inline void AddInput(onnx::ModelProto& model, const std::string& name, const Shape& shape) {
  Declare(*model.mutable_graph()->add_input(), name, shape);
}

inline void AddOutput(onnx::ModelProto& model, const std::string& name, const Shape& shape = {}) {
  Declare(*model.mutable_graph()->add_output(), name, shape);
}

// With no elements yet.
inline TensorProto& AddTensor(onnx::ModelProto& model, const std::string& name, const Shape& shape,
                              int type = TensorProto::FLOAT) {
  TensorProto& tensor = *model.mutable_graph()->add_initializer();
  tensor.set_name(name);
  tensor.set_data_type(type);
  tensor.mutable_dims()->Add(shape.begin(), shape.end());
  return tensor;
}

inline std::string BytesOfFloats(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

inline void AddFloats(onnx::ModelProto& model, const std::string& name, const Shape& shape,
                      const std::vector<float>& values) {
  AddTensor(model, name, shape).set_raw_data(BytesOfFloats(values));
}

inline void MakeExternal(TensorProto& tensor, const std::map<std::string, std::string>& entries) {
  tensor.set_data_location(TensorProto::EXTERNAL);
  for (const auto& [key, value] : entries) {
    onnx::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

inline onnx::NodeProto& Fill(onnx::NodeProto& node, const std::string& op, const Names& inputs,
                             const Names& outputs, const std::string& domain = "") {
  node.set_op_type(op);
  node.set_domain(domain);
  for (const std::string& input : inputs) node.add_input(input);
  for (const std::string& output : outputs) node.add_output(output);
  return node;
}

inline onnx::NodeProto& AddNode(onnx::ModelProto& model, const std::string& op, const Names& inputs,
                                const Names& outputs, const std::string& domain = "") {
  return Fill(*model.mutable_graph()->add_node(), op, inputs, outputs, domain);
}

inline onnx::AttributeProto& AddAttribute(onnx::NodeProto& node, const std::string& name,
                                          onnx::AttributeProto::AttributeType type) {
  onnx::AttributeProto& attribute = *node.add_attribute();
  attribute.set_name(name);
  attribute.set_type(type);
  return attribute;
}

inline void SetInt(onnx::NodeProto& node, const std::string& name, int64_t value) {
  AddAttribute(node, name, onnx::AttributeProto::INT).set_i(value);
}

inline absl::StatusOr<Graph> Read(const onnx::ModelProto& model) {
  const SharedBytes file = SharedBytes::Own(model.SerializeAsString());
  absl::StatusOr<Graph> graph = ReadGraph(file);
  if (graph.ok()) testing::KeepSeed("onnx", file.view);
  return graph;
}

inline const Leaf& LeafNamed(const Graph& graph, const std::string& name) {
  const Leaf* leaf = graph.FindLeaf(graph.Find(name));
  if (leaf == nullptr) throw std::out_of_range("no leaf " + name);
  return *leaf;
}

inline std::vector<double> ValuesOf(const Graph& graph, const std::string& name) {
  return LeafNamed(graph, name).data.ToDoubles();
}

inline Names NamesOf(const Graph& graph, absl::Span<const ValueId> values) {
  Names names;
  for (const ValueId value : values) names.push_back(value == kNoValue ? "" : graph.NameOf(value));
  return names;
}

}  // namespace flatgrad
