// Runs small ONNX models whose nodes are written as an op, operands and attributes.
#pragma once

#include "tests/io/models/onnx/models.h"
#include "tests/support/checks.h"

namespace flatgrad {

inline Tensor TensorOf(const Shape& shape, const std::vector<double>& values,
                       DType dtype = kFloat32) {
  return Tensor::FromDoubles({dtype, shape}, values);
}

inline void SetAttributes(onnx::NodeProto& node, const Attrs& attrs) {
  using onnx::AttributeProto;
  for (const auto& [name, value] : attrs) {
    if (value.type() == AttrType::kInt) {
      SetInt(node, name, value.AsInt());
    } else if (value.type() == AttrType::kFloat) {
      AddAttribute(node, name, AttributeProto::FLOAT).set_f(static_cast<float>(value.AsFloat()));
    } else if (value.type() == AttrType::kString) {
      AddAttribute(node, name, AttributeProto::STRING).set_s(value.AsString());
    } else if (value.type() == AttrType::kInts) {
      AttributeProto& list = AddAttribute(node, name, AttributeProto::INTS);
      for (const int64_t item : value.AsInts()) list.add_ints(item);
    } else if (value.type() == AttrType::kFloats) {
      AttributeProto& list = AddAttribute(node, name, AttributeProto::FLOATS);
      for (const double item : value.AsFloats()) list.add_floats(static_cast<float>(item));
    } else {
      AttributeProto& list = AddAttribute(node, name, AttributeProto::STRINGS);
      for (const std::string& item : value.AsStrings()) list.add_strings(item);
    }
  }
}

struct OneNode {
  std::string op;
  int opset = 21;
  std::vector<Tensor> inputs;
  Attrs attrs;
  int outputs = 1;
  std::string domain;

  // Throws a Refusal.
  std::vector<Tensor> Run() const {
    onnx::ModelProto model = NewModel();
    model.mutable_opset_import()->RemoveLast();
    model.mutable_opset_import(0)->set_domain(domain);
    model.mutable_opset_import(0)->set_version(opset);
    onnx::NodeProto& node = AddNode(model, op, {}, {}, domain);
    SetAttributes(node, attrs);
    NamedTensors fed;
    for (const Tensor& input : inputs) {
      const std::string name = absl::StrCat("x", fed.size());
      model.mutable_graph()->add_input()->set_name(name);
      node.add_input(name);
      fed[name] = input;
    }
    for (int output = 0; output < outputs; ++output) {
      node.add_output(absl::StrCat("y", output));
      AddOutput(model, node.output(output));
    }
    return testing::RunPlan(OrRefuse(Read(model)), fed);
  }
};

// Holds the node's last results against `wanted`.
inline void ExpectResults(const OneNode& node, const std::vector<Tensor>& wanted) {
  SCOPED_TRACE(absl::StrCat(node.op, " ", node.opset, " ", node.attrs.ToString()));
  const absl::StatusOr<std::vector<Tensor>> results = Guarded([&] { return node.Run(); });
  ASSERT_TRUE(results.ok()) << results.status();
  for (size_t index = 0; index < wanted.size(); ++index) {
    const Tensor& result = (*results)[results->size() - wanted.size() + index];
    EXPECT_EQ(result.type(), wanted[index].type());
    EXPECT_TRUE(testing::Close(result, wanted[index], 1e-5));
  }
}

}  // namespace flatgrad
