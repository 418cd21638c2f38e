// Writes the nodes of a head that was added to the model.
#include "absl/strings/match.h"
#include "base/refusal.h"
#include "graph/signature.h"
#include "graph/text_input.h"
#include "io/models/onnx/file/messages.h"
#include "io/models/onnx/file/written.h"
#include "io/models/onnx/writing/edits.h"

namespace flatgrad::importers::onnx_format {
namespace {

struct Twin {
  const char* ours;
  const char* theirs;
  int64_t axes_are_operands_from = 0;  // An opset.
};

// Those of runtime/transform/heads/text_classifier.h.
constexpr Twin kTwins[] = {{"cast", "Cast"},    {"expand_dims", "Unsqueeze", 13},
                           {"multiply", "Mul"}, {"reduce_sum", "ReduceSum", 13},
                           {"maximum", "Max"},  {"reduce_mean", "ReduceMean", 18},
                           {"divide", "Div"},   {"gemm", "Gemm"}};

void AddTensor(const std::string& name, const Tensor& data, onnx::ModelProto& model) {
  DeclareInitializer(name, data.type(), model).set_raw_data(data.data(), data.bytes());
}

void AddNode(const Graph& trained, const Node& node, onnx::ModelProto& model) {
  const auto* twin = std::ranges::find(kTwins, node.op, &Twin::ours);
  Require(twin != std::end(kTwins), Describe(node),
          " has no place in the ONNX model. Save the graph as .fg.");
  onnx::NodeProto& added = *model.mutable_graph()->add_node();
  added.set_op_type(twin->theirs);
  added.add_output(trained.NameOf(node.outputs[0]));
  for (const ValueId input : node.inputs) added.add_input(trained.NameOf(input));
  if (node.op == "cast") SetAttribute("to", NumberOf(kFloat32), added);
  if (node.op == "gemm") SetAttribute("transB", 1, added);
  if (absl::StartsWith(node.op, "reduce")) SetAttribute("keepdims", 0, added);
  if (twin->axes_are_operands_from == 0) return;
  const int64_t axis = AttrOr(node, "axes", Ints{0}).AsInts()[0];
  const bool is_operand = std::ranges::any_of(model.opset_import(), [&](const auto& opset) {
    return (opset.domain().empty() || opset.domain() == "ai.onnx") &&
           opset.version() >= twin->axes_are_operands_from;
  });
  if (!is_operand) return SetAttribute("axes", Ints{axis}, added);
  added.add_input(added.output(0) + "/axes");
  AddTensor(added.input(1), Tensor::FromInts({kInt64, {1}}, {axis}), model);
}

// As many samples as the tokens have, by the head's classes.
void DeclareScores(const Graph& trained, const Node& layer, onnx::GraphProto& file) {
  file.clear_output();
  onnx::ValueInfoProto& output = *file.add_output();
  output.set_name(trained.NameOf(layer.outputs[0]));
  auto& type = *output.mutable_type()->mutable_tensor_type();
  type.set_elem_type(onnx::TensorProto::FLOAT);
  auto& samples = *type.mutable_shape()->add_dim();
  for (const onnx::ValueInfoProto& input : file.input()) {
    const auto& shape = input.type().tensor_type().shape();
    if (input.name() == trained.signature().preparation.text->tokens && shape.dim_size() > 0) {
      samples = shape.dim(0);
    }
  }
  type.mutable_shape()->add_dim()->set_dim_value(
      trained.FindLeaf(layer.inputs[1])->data.shape()[0]);
}

}  // namespace

void AddNewHead(const Graph& trained, onnx::ModelProto& model, NamedTensors& tensors) {
  onnx::GraphProto& file = *model.mutable_graph();
  if (!trained.signature().preparation.text || trained.outputs.size() != 1) return;
  Graph names;
  ReserveNames(file, names);
  const auto is_new = [&](ValueId value) { return names.Find(trained.NameOf(value)) == kNoValue; };
  std::vector<bool> wanted(trained.value_count());
  wanted[trained.outputs[0]] = true;
  std::vector<const Node*> added;  // The last first.
  for (auto node = trained.nodes.rbegin(); node != trained.nodes.rend(); ++node) {
    if (!ProducesAny(*node, wanted) || !is_new(node->outputs[0])) continue;
    MarkOperands(*node, wanted);
    added.push_back(&*node);
  }
  if (added.empty() || added[0]->op != "gemm") return;
  for (auto node = added.rbegin(); node != added.rend(); ++node) AddNode(trained, **node, model);
  for (const Leaf& leaf : trained.leaves) {
    if (!wanted[leaf.value] || !is_new(leaf.value)) continue;
    AddTensor(trained.NameOf(leaf.value), leaf.data, model);
    tensors.erase(trained.NameOf(leaf.value));
  }
  DeclareScores(trained, *added[0], file);
}

}  // namespace flatgrad::importers::onnx_format
