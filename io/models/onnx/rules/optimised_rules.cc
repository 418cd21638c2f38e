// What ONNX Runtime's optimiser makes of layers outside transformers, and the ops that it offered
// before the standard had them. All are of kMicrosoftDomain.
#include "absl/strings/strip.h"
#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

// The node becomes the standard's op that `activation` names, applied to what `layer` gives. The
// attributes of the first have a prefix, or are one list, and the others are the layer's.
void Activate(OnnxNode& node, absl::FunctionRef<Value(Attrs)> layer) {
  const std::string name = node.Take("activation", "Identity").AsString();
  const OnnxRule* rule = OnnxRules().Find("", name);
  const auto* op = rule == nullptr ? nullptr : std::get_if<const char*>(&rule->spelling);
  if (op == nullptr) Unsupported("activation ", name);
  const std::vector<double> listed = node.Take("activation_params", Ints{}).AsFloats();
  Attrs own;
  Attrs others;
  if (!listed.empty() && name != "HardSwish") {  // Whose two are fixed.
    own.Set(name == "Clip" ? "min" : "alpha", listed[0]);
    if (listed.size() > 1) own.Set(name == "Clip" ? "max" : "beta", listed[1]);
  }
  for (const auto& [attr, value] : node.attrs) {
    absl::string_view rest = attr;
    Attrs& owner = absl::ConsumePrefix(&rest, "activation_") ? own : others;
    owner.Set(rest, value);
  }
  node.inputs = {layer(std::move(others))};
  node.attrs = std::move(own);
  node.op = *op;
  node.opset = kNewestOpset;
  if (rule->adapt != nullptr) rule->adapt(node);
}

// The fourth input is added before the activation.
void FusedConv(OnnxNode& node) {
  Activate(node, [&](Attrs attrs) {
    return PlusOptional(Apply("conv", {node[0], node[1], Maybe(node, 2)}, std::move(attrs)), node,
                        3);
  });
}

void FusedGemm(OnnxNode& node) {
  AdaptTransposes(node);
  Activate(node, [&](Attrs attrs) {
    return Apply("gemm", {node[0], node[1], Maybe(node, 2)}, std::move(attrs));
  });
}

// transBatch moves the first axis to just before the last.
Value FusedMatMul(OnnxNode& node) {
  const auto factor = [&](size_t input, const char* flag) {
    return node.Take(flag, 0).AsBool() ? MoveAxis(node[input], 0, -2) : node[input];
  };
  const Value product = MatMul(factor(0, "transBatchA"), factor(1, "transBatchB"),
                               node.Take("transA", 0).AsBool(), node.Take("transB", 0).AsBool());
  return product * node.Take("alpha", 1.0).AsFloat();
}

Value NhwcMaxPool(OnnxNode& node) {
  const Value x = MoveAxis(node[0], -1, 1);
  return MoveAxis(Apply("max_pool", {x}, std::exchange(node.attrs, {})), 1, -1);
}

// The differences are summed as they are: |a|^2 - 2ab + |b|^2 would cancel for close points.
Value CDist(OnnxNode& node) {
  const std::string metric = node.Take("metric", "sqeuclidean").AsString();
  if (metric != "euclidean" && metric != "sqeuclidean") Unsupported("metric ", metric);
  return Apply(metric == "euclidean" ? "reduce_norm2" : "reduce_sqnorm",
               {ExpandDims(node[0], 1) - node[1]}, {{"axes", 2}});
}

void Range(OnnxNode& node) {
  if (!node.Has(2)) node.SetInput(2, Like(node[0], 1));
}

constexpr OnnxRule kRules[] = {
    {"CDist", CDist},
    {"ExpandDims", "expand_dims"},
    {"FusedConv", "", FusedConv},
    {"FusedGemm", "", FusedGemm},
    {"FusedMatMul TransposeMatMul", FusedMatMul},
    {"GatherND", "gather_nd"},
    {"GridSample", "grid_sample", AdaptGridSample},
    {"Inverse", "matrix_inverse"},
    {"NhwcMaxPool", NhwcMaxPool},
    {"Range", "range", Range},
    {"Trilu", "trilu"},
};

}  // namespace

Value MoveAxis(Value x, int64_t from, int64_t to) {
  const Value axes = Arange(Apply("size", {ShapeOf(x)}));
  const auto axis = [&](int64_t place) {
    return Apply("gather", {axes, WriterOf(x).IntConstant(place)});
  };
  const auto one_if_less = [](Value a, Value b) { return Cast(Apply("less", {a, b}), kInt64); };
  const Value among_others = axes - one_if_less(axis(to), axes);
  const Value others = among_others + (1 - one_if_less(among_others, axis(from)));
  return Apply("transpose", {x, Where(Apply("equals", {axes, axis(to)}), axis(from), others)});
}

RuleTable OptimisedRules() { return kRules; }

}  // namespace flatgrad::importers::onnx_format
