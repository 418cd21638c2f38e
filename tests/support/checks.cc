#include "tests/support/checks.h"

#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "base/refusal.h"
#include "io/models/fg/fg.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/reference.h"

namespace flatgrad::testing {
namespace {

std::string UpstreamName(const Graph& graph, size_t output) {
  return absl::StrCat("upstream", graph.leaves.size(), "_", output);
}

std::vector<ValueId> FloatInputs(const Graph& graph, const NamedTensors& fed) {
  std::vector<ValueId> inputs = graph.LeavesOf(LeafKind::kInput);
  std::erase_if(inputs,
                [&](ValueId input) { return !IsFloat(fed.at(graph.NameOf(input)).dtype()); });
  return inputs;
}

Tensor Moved(const Tensor& from, const Tensor& direction, double step) {
  Tensor moved = from.Clone();
  for (int64_t i = 0; i < from.size(); ++i)
    moved.Set(i, from.DoubleAt(i) + step * direction.DoubleAt(i));
  return moved;
}

// The slope along `direction` of the outputs weighted by their upstreams, which are in `fed`.
double CentralDifference(const Graph& graph, NamedTensors fed, const std::string& name,
                         const Tensor& direction) {
  constexpr double kStep = 1e-6;
  const Tensor centre = fed.at(name);
  fed[name] = Moved(centre, direction, kStep);
  const std::vector<Tensor> above = RunReference(graph, fed);
  fed[name] = Moved(centre, direction, -kStep);
  const std::vector<Tensor> below = RunReference(graph, fed);
  double slope = 0;
  for (size_t output = 0; output < above.size(); ++output) {
    if (!IsFloat(above[output].dtype())) continue;
    const Tensor& upstream = fed.at(UpstreamName(graph, output));
    for (int64_t i = 0; i < upstream.size(); ++i) {
      const double high = above[output].DoubleAt(i);
      const double low = below[output].DoubleAt(i);
      if (high != low) slope += upstream.DoubleAt(i) * (high - low) / (2 * kStep);
    }
  }
  return slope;
}

// With its inputs as defaults. Large graphs, and nearly equal ones, would only slow a fuzzer down.
void KeepAsSeed(Graph graph, const NamedTensors& fed) {
  constexpr size_t kMaxSeedBytes = 8 << 10;
  std::string ops;
  std::string details;
  for (const Node& node : graph.nodes) {
    absl::StrAppend(&ops, node.op, " ");
    absl::StrAppend(&details, node.attrs.ToString());
  }
  for (Leaf& leaf : graph.leaves) {
    const auto found = fed.find(graph.NameOf(leaf.value));
    if (found != fed.end()) leaf.data = found->second;
    absl::StrAppend(&details, ToString(leaf.data.shape()), leaf.data.dtype() == kFloat32);
  }
  std::string binary;
  WriteFg(graph, [&](absl::string_view piece) { absl::StrAppend(&binary, piece); });
  if (binary.size() > kMaxSeedBytes) return;
  KeepSeed("fg", binary, ops + details);
  std::string text;
  WriteFgJson(graph, [&](absl::string_view piece) { absl::StrAppend(&text, piece); });
  KeepSeed("json", text, ops);
}

}  // namespace

Tensor RandomTensor(const TensorType& type, uint64_t key, double low, double high) {
  Tensor tensor = Tensor::Uninitialized(type);
  key = RandomBits(key, 0);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    const double unit = RandomUnit(key, i);
    tensor.Set(i,
               IsFloat(type.dtype)
                   ? low + unit * (high - low)
                   : std::ceil(low) + std::floor(unit * (std::floor(high) - std::ceil(low) + 1)));
  }
  return tensor;
}

double ToleranceOf(DType dtype) {
  return dtype == kFloat64    ? 1e-10
         : dtype == kFloat32  ? 2e-5
         : dtype == kFloat16  ? 4e-3
         : dtype == kBFloat16 ? 3e-2
                              : 0;
}

::testing::AssertionResult Close(const Tensor& got, const Tensor& want, double tolerance) {
  if (got.type() != want.type()) {
    return ::testing::AssertionFailure()
           << "is " << ToString(got.type()) << ", not " << ToString(want.type());
  }
  if (got.Identical(want)) return ::testing::AssertionSuccess();
  const std::vector<double> values = got.ToDoubles();
  const std::vector<double> wanted = want.ToDoubles();
  double typical = 1e-3;
  for (const double value : wanted) {
    if (std::isfinite(value)) typical += std::fabs(value) / static_cast<double>(wanted.size());
  }
  for (int64_t i = 0; i < got.size(); ++i) {
    const double a = values[i];
    const double b = wanted[i];
    const bool close = !IsFloat(got.dtype()) ? got.IntAt(i) == want.IntAt(i)
                       : std::isfinite(b) ? std::fabs(a - b) <= tolerance * (std::fabs(b) + typical)
                                          : a == b || (std::isnan(a) && std::isnan(b));
    if (!close) {
      return ::testing::AssertionFailure()
             << "element " << i << " of " << ToString(got.type()) << " is " << a << ", not " << b;
    }
  }
  return ::testing::AssertionSuccess();
}

Graph Built(GraphBuilder builder) { return OrRefuse(std::move(builder).Build()); }

std::vector<Tensor> RunPlan(const Graph& graph, const NamedTensors& fed,
                            const runtime::Backend& backend) {
  if (SeedFolder() != nullptr) KeepAsSeed(graph, fed);
  const auto session = OrRefuse(
      runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs, {}, 0, backend));
  std::vector<Tensor> inputs;
  for (const Leaf* leaf : session->inputs()) inputs.push_back(fed.at(graph.NameOf(leaf->value)));
  std::vector<Tensor> outputs;
  OrRefuse(session->Run(inputs, outputs));
  return outputs;
}

std::vector<Tensor> RunReference(const Graph& graph, const NamedTensors& fed) {
  return OrRefuse(runtime::EvaluateReference(graph, fed, graph.outputs));
}

std::vector<Tensor> ExpectPlanMatchesReference(const Graph& graph, const NamedTensors& fed,
                                               double tolerance) {
  std::vector<Tensor> got = RunPlan(graph, fed);
  const std::vector<Tensor> want = RunReference(graph, fed);
  for (size_t i = 0; i < want.size(); ++i) {
    EXPECT_TRUE(Close(got[i], want[i], std::max(tolerance, ToleranceOf(want[i].dtype()))))
        << "the plan's " << graph.NameOf(graph.outputs[i]) << " departs from the reference";
  }
  return got;
}

Graph GradientGraph(const Graph& graph, NamedTensors& fed, bool ones) {
  const std::vector<Tensor> results = RunReference(graph, fed);
  const std::vector<ValueId> wrt = FloatInputs(graph, fed);
  Graph gradient = graph;
  std::vector<runtime::Seed> seeds;
  for (size_t output = 0; output < results.size(); ++output) {
    if (!IsFloat(results[output].dtype())) continue;
    const std::string name = UpstreamName(graph, output);
    fed[name] = RandomTensor(results[output].type(), RandomKey(0, name), ones ? 1 : -1, 1);
    seeds.push_back({graph.outputs[output], gradient.Intern(name)});
    gradient.leaves.push_back({LeafKind::kInput, seeds.back().upstream});
  }
  gradient.outputs = runtime::AppendGradients(gradient, seeds, wrt);
  return gradient;
}

void ExpectGradientsMatchDifferences(const Graph& graph, const NamedTensors& fed) {
  NamedTensors with_upstreams = fed;
  const Graph gradient = GradientGraph(graph, with_upstreams);
  const std::vector<Tensor> gradients = RunPlan(gradient, with_upstreams);
  const std::vector<ValueId> wrt = FloatInputs(graph, fed);
  for (size_t index = 0; index < wrt.size(); ++index) {
    const std::string& name = graph.NameOf(wrt[index]);
    ASSERT_EQ(ToString(gradients[index].type()), ToString(fed.at(name).type()));
    const Tensor direction = RandomTensor(gradients[index].type(), RandomKey(1, name), -1, 1);
    double slope = 0;
    double size = 1;
    for (int64_t i = 0; i < direction.size(); ++i) {
      slope += direction.DoubleAt(i) * gradients[index].DoubleAt(i);
      size += std::fabs(direction.DoubleAt(i) * gradients[index].DoubleAt(i));
    }
    EXPECT_NEAR(slope, CentralDifference(graph, with_upstreams, name, direction), 2e-6 * size)
        << "in the gradient of " << name;
  }
}

}  // namespace flatgrad::testing
