// Normalisations, most of whose definitions differ from one opset to another.
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// Adds the node, whose first input is `x` in another shape, and gives its first result x's again.
void AddInShapeOf(OnnxNode& node, Value x) {
  const Value shape = ShapeOf(x);
  const Value y = std::exchange(node.outputs[0], node.Fresh(node.op));
  node.AddToGraph();
  node.op = "reshape";
  node.inputs = {node.outputs[0], shape};
  node.outputs = {y};
  node.attrs = {};
}

// [batch, channels, rest]. With 0 as the count, the channels stay as they are.
Value AsChannels(Value x, int64_t count) {
  return Apply("reshape", {x}, {{"shape", Ints{0, count, -1}}, {"zero_copies", true}});
}

// Outputs 3 and 4, up to opset 13. The second is the inverse deviation, as in ONNX Runtime.
void DefineSavedStatistics(OnnxNode& node) {
  const Value x = AsChannels(node[0], 0);
  const Attrs others = {{"axes", Ints{0, 2}}};
  node.Default("epsilon", 1e-5);
  node.Define(3, Apply("reduce_mean", {x}, others));
  const Value variance = Apply("reduce_variance", {x}, others);
  node.Define(4, Apply("rsqrt", {variance + node.attrs.at("epsilon").AsFloat()}));
  node.outputs.resize(3);
}

// With spatial=0 each element of a sample is a channel. MXNet's exporter set it for the usual op,
// so the size of the statistics says how many channels there are.
void BatchNormalization(OnnxNode& node) {
  RequireOpset<7>(node);
  if (node.Take("training_mode", node.outputs.size() > 1).AsBool()) {
    node.attrs.Set("training", true);
  }
  const Value x = node[0];
  const bool spatial = node.Take("spatial", true).AsBool();
  if (!spatial) {
    const Value channels = Apply("size", {node[3]});
    const Value shape = Apply("stack", {Like(channels, 0), channels, Like(channels, -1)});
    node.inputs[0] = Apply("reshape", {x, shape}, {{"zero_copies", true}});
  }
  if (node.outputs.size() > 3) DefineSavedStatistics(node);
  if (!spatial) AddInShapeOf(node, x);
}

// Before opset 21 there is a scale and a bias for each group, not for each channel.
void GroupNormalization(OnnxNode& node) {
  TakeStashType(node);
  const int64_t groups = node.TakeRequired("num_groups").AsInt();
  if (node.opset >= 21) return node.attrs.Set("groups", groups);
  const Value x = node[0];
  node.op = "instance_norm";
  node.inputs[0] = AsChannels(x, groups);
  AddInShapeOf(node, x);
}

// The mean and the inverse deviation have the stash type.
void LayerNormalization(OnnxNode& node) {
  const DType stash = DTypeOf(node.Take("stash_type", 1).AsInt());
  for (Value& output : absl::MakeSpan(node.outputs).subspan(1)) {
    if (!output) continue;
    const Value own = node.draft.Fresh(output.name() + ".layer_norm");
    node.AddNode("cast", {own}, {std::exchange(output, own)}, {{"dtype", stash}});
  }
}

// Before opset 9 it normalises the channels apart or together, and may only centre them.
void MeanVarianceNormalization(OnnxNode& node) {
  const Value x = node[0];
  if (node.opset < 9) {
    const Ints axes = node.Take("across_channels", false).AsBool() ? Iota(4) : Ints{0, 2, 3};
    if (node.Take("normalize_variance", true).AsBool()) return node.attrs.Set("axes", axes);
    return node.Give({x - Apply("reduce_mean", {x}, {{"axes", axes}, {"keep_dims", true}})});
  }
  const Attr* axes = node.attrs.Find("axes");
  if (axes == nullptr || !axes->AsInts().empty()) return;
  node.attrs.Set("axes", 0);  // An empty list means all.
  node.inputs[0] = Apply("reshape", {x}, {{"shape", -1}});
  AddInShapeOf(node, x);
}

// ONNX Runtime's. The second output is the factor that normalises, which a layer norm of x and -x
// gives too.
void SimplifiedLayerNorm(OnnxNode& node) {
  TakeStashType(node);
  if (node.outputs.size() != 2) return;
  const Value balanced = Concat({node[0], Apply("neg", {node[0]})}, -1);
  node.AddNode("layer_norm", {balanced}, {{}, {}, node.outputs[1]}, node.attrs);
  node.outputs.pop_back();
}

constexpr OnnxRule kRules[] = {
    {"BatchNormalization", "batch_norm", BatchNormalization},
    {"GroupNormalization", "group_norm", GroupNormalization},
    {"InstanceNormalization", "instance_norm"},
    {"LRN", "lrn"},
    {"LayerNormalization", "layer_norm", LayerNormalization},
    {"LpNormalization", "lp_normalize"},
    {"MeanVarianceNormalization", "mean_variance_norm", MeanVarianceNormalization},
    {"RMSNormalization", "rms_norm", TakeStashType},
    {"SimplifiedLayerNormalization", "rms_norm", SimplifiedLayerNorm},
};

}  // namespace

RuleTable NormRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
