// What ONNX Runtime's optimiser makes of layers outside transformers, and the ops that it offered
// before the standard had them. All are of kMicrosoftDomain.
#include <array>

#include "io/models/onnx/rules/rules.h"

namespace flatgrad::importers::onnx_format {
namespace {

struct Activation {
  absl::string_view name;
  const char* op;
  std::array<const char*, 2> parameters = {};
};

constexpr Activation kActivations[] = {
    {"", "identity"},
    {"Clip", "clip", {"min", "max"}},
    {"Elu", "elu", {"alpha"}},
    {"HardSigmoid", "hardsigmoid", {"alpha", "beta"}},
    {"HardSwish", "hardswish"},
    {"LeakyRelu", "leaky_relu", {"alpha"}},
    {"Relu", "relu"},
    {"Selu", "selu", {"alpha", "gamma"}},
    {"Sigmoid", "sigmoid"},
    {"Softplus", "softplus"},
    {"Softsign", "softsign"},
    {"Tanh", "tanh"},
    {"ThresholdedRelu", "thresholdedrelu", {"alpha"}},
};

// Takes the activation's attributes, which are one list or have a prefix, and makes the node apply
// it to what `layer` gives for the other attributes.
void Activate(OnnxNode& node, absl::FunctionRef<Value(Attrs)> layer) {
  const std::string name = node.Take("activation", "").AsString();
  const Activation* found = std::ranges::find(kActivations, name, &Activation::name);
  if (found == std::end(kActivations)) Unsupported("activation ", name);
  const std::vector<double> listed = node.Take("activation_params", Ints{}).AsFloats();
  Attrs own;
  for (size_t index = 0; index < 2 && found->parameters[index] != nullptr; ++index) {
    const char* parameter = found->parameters[index];
    if (index < listed.size()) own.Set(parameter, listed[index]);
    if (const auto value = node.Take(absl::StrCat("activation_", parameter)))
      own.Set(parameter, *value);
  }
  node.inputs = {layer(std::exchange(node.attrs, own))};
  node.op = found->op;
  if (name == "ThresholdedRelu") node.attrs.Set("threshold", node.Take("alpha", 1.0));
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
