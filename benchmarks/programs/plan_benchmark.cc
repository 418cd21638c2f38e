// Whole plans on all cores: each founding op and its partner on 16 million floats, in bytes that
// must be read or written, and the cost of a small node.
#include <benchmark/benchmark.h>

#include "backends/cpu/plans/plan.h"
#include "base/refusal.h"
#include "graph/graph_builder.h"
#include "runtime/execute/sessions/session.h"

namespace flatgrad::runtime {
namespace {

constexpr int64_t kSide = 4096;

Tensor Filled(Shape shape, int seed) {
  Tensor tensor = Tensor::Uninitialized({kFloat32, std::move(shape)});
  auto* data = reinterpret_cast<float*>(tensor.mutable_data());
  for (int64_t i = 0; i < tensor.size(); ++i) {
    data[i] = static_cast<float>(i * (2 * seed + 3) % 1009) / 100 - 4.995F;
  }
  return tensor;
}

// Returns the bytes of the inputs and outputs. Each input is [rows, columns], but the last one is
// `last_columns` wide.
int64_t Run(benchmark::State& state, GraphBuilder builder, int64_t rows, int64_t columns,
            int64_t last_columns) {
  const auto graph = std::make_shared<const Graph>(OrRefuse(std::move(builder).Build()));
  const auto session = OrRefuse(Session::Create(graph, graph->outputs));
  std::vector<Tensor> inputs;
  for (const Leaf* leaf : session->inputs()) {
    const bool last = leaf == session->inputs().back();
    inputs.push_back(Filled({rows, last ? last_columns : columns}, leaf->value));
  }
  std::vector<Tensor> outputs;
  OrRefuse(session->Run(inputs, outputs));
  while (state.KeepRunning()) OrRefuse(session->Run(inputs, outputs));
  int64_t bytes = 0;
  for (const Tensor& output : outputs) bytes += output.bytes();
  const std::shared_ptr<const Plan> plan = OrRefuse(session->PlanFor(inputs));
  for (const Buffer& buffer : plan->buffers)
    bytes += buffer.kind == Buffer::kInput ? buffer.bytes : 0;
  return bytes;
}

void FoundingOp(benchmark::State& state, const std::string& op, int arity, bool partner) {
  GraphBuilder builder;
  std::vector<std::string> inputs(arity + (partner ? 1 : 0));
  std::vector<std::string> outputs(partner ? arity : 1);
  for (size_t i = 0; i < inputs.size(); ++i) inputs[i] = builder.Input(absl::StrCat("x", i));
  for (size_t i = 0; i < outputs.size(); ++i) builder.Output(outputs[i] = absl::StrCat("y", i));
  builder.AddNode(partner ? op + "_bp" : op,
                  std::vector<absl::string_view>(inputs.begin(), inputs.end()),
                  std::vector<absl::string_view>(outputs.begin(), outputs.end()));
  const int64_t last_columns = partner && op == "crelu" ? 2 * kSide : kSide;
  const int64_t bytes = Run(state, std::move(builder), kSide, kSide, last_columns);
  state.counters["GB"] = {static_cast<double>(bytes) / 1e9,
                          benchmark::Counter::kIsIterationInvariantRate};
}

// A chain of one op on [rows, 8]. Element-wise nodes fuse, while each product is a step of its own.
void SmallNodes(benchmark::State& state, const char* op, int64_t rows, double value) {
  constexpr int kNodes = 1000;
  GraphBuilder builder;
  std::string x = builder.Input("x");
  const std::string w = builder.Constant(
      "w", Tensor::FromDoubles({kFloat32, {8, 8}}, std::vector<double>(64, value)));
  for (int node = 0; node < kNodes; ++node) x = builder.Apply(op, {x, w});
  builder.Output(x);
  Run(state, std::move(builder), rows, 8, 8);
  state.counters["node"] = {
      kNodes, benchmark::Counter::kIsIterationInvariantRate | benchmark::Counter::kInvert};
}

void Register() {
  constexpr std::pair<const char*, int> kFoundingOps[] = {
      {"crelu", 1},    {"thresholdedrelu", 1}, {"squaredsubtract", 2}, {"floormod", 2},
      {"mergeadd", 3}, {"mergeavg", 3},        {"mergemax", 3},        {"mergemaxindex", 3}};
  for (const auto& [op, arity] : kFoundingOps) {
    for (const bool partner : {false, true}) {
      if (partner && op == absl::string_view("mergemaxindex")) continue;
      const std::string name = absl::StrCat(op, partner ? "_bp" : "");
      benchmark::RegisterBenchmark(name.c_str(), FoundingOp, op, arity, partner)
          ->UseRealTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
  benchmark::RegisterBenchmark("small/add", SmallNodes, "add", 8, 1.0);
  benchmark::RegisterBenchmark("small/matmul", SmallNodes, "matmul", 1, 0.125);
}

}  // namespace
}  // namespace flatgrad::runtime

int main(int argc, char** argv) {
  flatgrad::runtime::Register();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
