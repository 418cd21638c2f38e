#include "io/data/task/perceptron.h"

#include "absl/strings/str_join.h"
#include "base/refusal.h"
#include "graph/graph_builder.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/values/first_weights.h"

namespace flatgrad::runtime {
namespace {

constexpr char kInput[] = "x";
constexpr int64_t kLayers = 2;
constexpr int64_t kNarrow = 64;
constexpr int64_t kWide = 128;
constexpr int64_t kSamplesForWide = 20'000;

std::string AddLayer(GraphBuilder& builder, const std::string& name, const std::string& input,
                     int64_t inputs, int64_t outputs, const std::string& result) {
  const std::string weights =
      builder.Parameter(name + "/w", {kFloat32, {inputs, outputs}}, "glorot_uniform");
  const std::string bias = builder.Parameter(name + "/b", {kFloat32, {outputs}}, "zeros");
  return builder.Apply("gemm", {input, weights, bias}, result);
}

}  // namespace

Task TaskOfPerceptron(const std::string& attach, const std::string& labels) {
  Task task{.features = {{kInput, kFloat32}},
            .labels = Slot{labels},
            .attaches = true,
            .builds = true,
            .is_linear_regression = BearsScaledLabels(attach)};
  if (!attach.empty()) task.has_classes = HasClasses(attach);
  return task;
}

Graph BuildPerceptron(const Preparation& preparation, int64_t outputs, int64_t samples,
                      const PerceptronShape& shape, uint64_t seed) {
  GraphBuilder builder;
  int64_t inputs = preparation.columns.at(kInput).sample.size();
  std::string value = builder.Input(kInput, kFloat32, Shape{kAnySize, inputs});
  const int64_t width = shape.width.value_or(samples < kSamplesForWide ? kNarrow : kWide);
  for (int64_t layer = 1; layer <= shape.layers.value_or(kLayers); ++layer) {
    const std::string name = absl::StrCat("hidden", layer);
    value = AddLayer(builder, name, value, std::exchange(inputs, width), width, name + "/sum");
    value = builder.Apply("relu", {value}, name + "/relu");
    value = builder.Apply("dropout", {value}, name, {{"ratio", 0.0}});
  }
  const bool has_classes = !preparation.targets()[0].words.empty();
  value = AddLayer(builder, "head", value, inputs, outputs, has_classes ? "logits" : "y");
  if (has_classes) {
    value = builder.Apply(outputs == 1 ? "sigmoid" : "softmax", {value}, "probabilities");
  }
  builder.Output(value);
  Graph graph = OrRefuse(std::move(builder).Build());
  InitializeParameters(graph, seed);
  return graph;
}

std::string DescribePerceptron(const Graph& graph) {
  std::vector<int64_t> widths;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kParameter || leaf.data.rank() != 2) continue;
    if (widths.empty()) widths.push_back(leaf.data.shape()[0]);
    widths.push_back(leaf.data.shape()[1]);
  }
  return absl::StrCat("model: a new perceptron, ", absl::StrJoin(widths, " -> "), "\n");
}

void SetDropout(Graph& graph, double ratio) {
  for (Node& node : graph.nodes) {
    if (node.op == "dropout") node.attrs.Set("ratio", ratio);
  }
}

}  // namespace flatgrad::runtime
