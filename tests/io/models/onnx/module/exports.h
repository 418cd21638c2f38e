// Builds models as PyTorch's exporters write them, and looks at what is made of those.
#pragma once

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "graph/signature.h"
#include "io/models/onnx/writing/writer.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/transform/weights/load_weights.h"
#include "runtime/transform/weights/module_weights.h"
#include "tests/io/models/onnx/models.h"

namespace flatgrad {

using Values = std::vector<double>;

// Adds an entry to the metadata_props in `field`, which libonnx's classes may not know.
inline void AddProperty(google::protobuf::MessageLite& message, int field, const std::string& key,
                        const std::string& value) {
  onnx::StringStringEntryProto entry;
  entry.set_key(key);
  entry.set_value(value);
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream out(&stream);
    out.WriteTag(8 * field + 2);
    out.WriteVarint64(entry.ByteSizeLong());
    out.WriteString(entry.SerializeAsString());
  }
  ASSERT_TRUE(message.MergeFromString(bytes));
}

inline Tensor Matrix(const Shape& shape, const Values& values) {
  return Tensor::FromDoubles({kFloat32, shape}, values);
}

// A model from "x" to "y".
class Exported : public ::testing::Test {
 protected:
  Exported() {
    model_.set_producer_name("pytorch");
    AddOutput(model_, "y");
  }

  void Input(const Shape& shape, const Values& values) {
    AddInput(model_, "x", shape);
    x_ = Matrix(shape, values);
  }

  onnx::NodeProto& Add(const std::string& name, const std::string& op, const Names& inputs,
                       const std::string& output) {
    onnx::NodeProto& node = AddNode(model_, op, inputs, {output});
    node.set_name(name);
    return node;
  }

  Graph Load() const { return ValueOrFail(Read(model_)); }

  static Graph WrittenAndRead(const Graph& graph) {
    const ScratchFolder folder;
    EXPECT_EQ(WriteOnnxWeights(graph, folder.Path("out.onnx")), absl::OkStatus());
    return ValueOrFail(LoadGraph(folder.Path("out.onnx")));
  }

  static Names Parameters(const Graph& graph) {
    return NamesOf(graph, graph.LeavesOf(LeafKind::kParameter));
  }

  Values Y(const Graph& graph) const {
    runtime::BoundRequest run(runtime::RequestValues(graph, {graph.Find("y")}), {{"x", x_}});
    run.Run();
    return run.Results().at("y").ToDoubles();
  }

  // Of the sum of y.
  Values Gradient(const Graph& graph, const std::string& name) const {
    runtime::BoundRequest run(runtime::RequestGradients(graph, runtime::SeedsFor({graph.Find("y")}),
                                                        {graph.Find(name)}, {}, nullptr),
                              {{"x", x_}});
    run.Run();
    return run.Results().at(name).ToDoubles();
  }

  static Names SavedNames(const Graph& graph) {
    Names names;
    for (const auto& [name, array] : runtime::ModuleWeightsOf(graph)) names.push_back(name);
    return names;
  }

  absl::Status Give(Graph& graph, const NamedTensors& arrays) {
    return Guarded([&] { runtime::LoadWeights(graph, arrays, {}, warnings_); });
  }

  onnx::ModelProto model_ = NewModel();
  Tensor x_;
  runtime::Warnings warnings_;
};

}  // namespace flatgrad
