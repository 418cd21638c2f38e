#include "io/models/onnx/rules/norms.h"

#include "io/models/onnx/rules/symbol.h"

namespace flatgrad::importers::onnx_format {
namespace {

// Adds the node, whose first input is `x` in another shape, and gives its first result x's again.
void AddInShapeOf(const Symbol& x) {
  OnnxNode& node = x.node;
  const std::string shape = x.Apply("shape_of").name;
  const std::string y = node.outputs[0];
  node.outputs[0] = node.draft.FreshName(absl::StrCat(y, ".", node.op));
  node.AddToGraph();
  node.op = "reshape";
  node.inputs = {node.outputs[0], shape};
  node.outputs = {y};
  node.attrs = {};
}

// [batch, channels, rest]. With 0 as the count, the channels stay as they are.
Symbol AsChannels(const Symbol& x, int64_t count) {
  return x.Apply("reshape", {{"shape", Ints{0, count, -1}}, {"zero_copies", true}});
}

// Outputs 3 and 4, up to opset 13. The second is the inverse deviation, as in ONNX Runtime.
void DefineSavedStatistics(OnnxNode& node) {
  const Symbol x = AsChannels(InputOf(node, 0), 0);
  const Attrs others = {{"axes", Ints{0, 2}}};
  node.Default("epsilon", 1e-5);
  x.Apply("reduce_mean", others).Define(3);
  (x.Apply("reduce_variance", others) + node.attrs.at("epsilon").AsFloat())
      .Apply("rsqrt")
      .Define(4);
  node.outputs.resize(3);
}

}  // namespace

void TakeStashType(OnnxNode& node) { node.Take("stash_type"); }

// With spatial=0 each element of a sample is a channel. MXNet's exporter set it for the usual op,
// so the size of the statistics says how many channels there are.
void BatchNormalization(OnnxNode& node) {
  RequireOpset<7>(node);
  if (node.Take("training_mode", node.outputs.size() > 1).AsBool()) {
    node.attrs.Set("training", true);
  }
  const Symbol x = InputOf(node, 0);
  const bool spatial = node.Take("spatial", true).AsBool();
  if (!spatial) {
    const Symbol channels = InputOf(node, 3).Apply("size");
    const std::string shape =
        node.Helper("stack", {channels.Number(0).name, channels.name, channels.Number(-1).name});
    node.inputs[0] = node.Helper("reshape", {x.name, shape}, {{"zero_copies", true}});
  }
  if (node.outputs.size() > 3) DefineSavedStatistics(node);
  if (!spatial) AddInShapeOf(x);
}

// Before opset 21 there is a scale and a bias for each group, not for each channel.
void GroupNormalization(OnnxNode& node) {
  TakeStashType(node);
  const int64_t groups = node.TakeRequired("num_groups").AsInt();
  if (node.opset >= 21) return node.attrs.Set("groups", groups);
  const Symbol x = InputOf(node, 0);
  node.op = "instance_norm";
  node.inputs[0] = AsChannels(x, groups).name;
  AddInShapeOf(x);
}

// The mean and the inverse deviation have the stash type.
void LayerNormalization(OnnxNode& node) {
  const DType stash = DTypeOf(node.Take("stash_type", 1).AsInt());
  for (std::string& output : absl::MakeSpan(node.outputs).subspan(1)) {
    if (output.empty()) continue;
    const std::string own = node.draft.FreshName(output + ".layer_norm");
    node.draft.builder.AddNode("cast", {own}, {output}, {{"dtype", stash}}, node.name);
    output = own;
  }
}

// Before opset 9 it normalises the channels apart or together, and may only centre them.
void MeanVarianceNormalization(OnnxNode& node) {
  const Symbol x = InputOf(node, 0);
  if (node.opset < 9) {
    const Ints axes = node.Take("across_channels", false).AsBool() ? Iota(4) : Ints{0, 2, 3};
    if (node.Take("normalize_variance", true).AsBool()) return node.attrs.Set("axes", axes);
    return Give(x - x.Apply("reduce_mean", {{"axes", axes}, {"keep_dims", true}}));
  }
  const Attr* axes = node.attrs.Find("axes");
  if (axes == nullptr || !axes->AsInts().empty()) return;
  node.attrs.Set("axes", 0);  // An empty list means all.
  node.inputs[0] = x.Apply("reshape", {{"shape", -1}}).name;
  AddInShapeOf(x);
}

}  // namespace flatgrad::importers::onnx_format
