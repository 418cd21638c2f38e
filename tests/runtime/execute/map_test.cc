// A map against a loop over its items, for every op's samples and their partners.
#include "runtime/execute/mapping/map.h"

#include <gmock/gmock.h>

#include "graph/elements.h"
#include "ops/language/registry.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/values/variables.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {
namespace {

constexpr int64_t kItems = 3;

// Floats shrink a little, which keeps most in their domain. Others change places if they `move`.
Tensor Varied(const Tensor& array, int64_t item, bool move) {
  if (array.size() == 0) return array;
  if (IsFloat(array.dtype())) {
    std::vector<double> numbers = array.ToDoubles();
    for (double& number : numbers) number *= 1 - static_cast<double>(item) / 16;
    return Tensor::FromDoubles(array.type(), numbers);
  }
  Tensor moved = array.Clone();
  const int64_t step = move ? item % array.size() * SizeOf(array.dtype()) : 0;
  std::rotate(moved.mutable_data(), moved.mutable_data() + step,
              moved.mutable_data() + moved.bytes());
  return moved;
}

// Nothing if their types differ.
Tensor StackOf(const std::vector<Tensor>& items) {
  Tensor stack = Tensor::Zeros(Stacked(items[0].type(), std::ssize(items)));
  std::byte* to = stack.mutable_data();
  for (const Tensor& item : items) {
    if (item.type() != items[0].type()) return {};
    to = std::copy_n(item.data(), item.bytes(), to);
  }
  return stack;
}

// False if the items do not suit the graph one by one, so that nothing could be compared.
bool ExpectAsLoop(Graph graph, NamedTensors fed, const std::vector<std::string>& mapped,
                  bool move) {
  std::vector<NamedTensors> items(kItems, fed);
  std::vector<std::vector<Tensor>> results(graph.outputs.size());
  for (int64_t item = 0; item < kItems; ++item) {
    for (const std::string& name : mapped) items[item][name] = Varied(fed[name], item, move);
    const auto each = Guarded([&] { return RunReference(graph, items[item]); });
    if (!each.ok()) return false;
    for (size_t at = 0; at < results.size(); ++at) results[at].push_back((*each)[at]);
  }
  if (std::ranges::any_of(results, [](const auto& each) { return !StackOf(each); })) return false;
  std::vector<runtime::Mapping> mappings;
  for (const std::string& name : mapped) {
    mappings.push_back({graph.Find(name), runtime::AppendInput(graph, name + "s")});
    fed[name + "s"] = StackOf({items[0][name], items[1][name], items[2][name]});
  }
  graph.outputs = runtime::AppendMap(graph, mappings, graph.outputs, /*memory_limit=*/0);
  const std::vector<Tensor> got = RunPlan(graph, fed);
  for (size_t at = 0; at < got.size(); ++at) {
    EXPECT_TRUE(Close(got[at], StackOf(results[at]), 10 * ToleranceOf(got[at].dtype())))
        << "output " << at << " with " << ::testing::PrintToString(mapped) << " mapped";
  }
  return true;
}

// All inputs are mapped, as for each sample's gradients, and then the first and the last alone. The
// last of a partner is an upstream, as for a Jacobian.
int ExpectEachWayAsLoop(const Graph& graph, const NamedTensors& fed) {
  std::vector<std::string> all;
  for (const ValueId input : graph.LeavesOf(LeafKind::kInput)) all.push_back(graph.NameOf(input));
  if (all.empty() || graph.outputs.empty()) return 0;
  std::vector<std::vector<std::string>> ways = {all};
  if (all.size() > 1) ways.insert(ways.end(), {{all.front()}, {all.back()}});
  int compared = 0;
  for (const std::vector<std::string>& mapped : ways)
    compared += ExpectAsLoop(graph, fed, mapped, true) || ExpectAsLoop(graph, fed, mapped, false);
  return compared;
}

TEST(Map, GivesWhatALoopDoesForEveryOpAndItsPartner) {
  int compared = 0;
  for (const ops::Op& op : ops::BuiltinOps().ops()) {
    if (op.internal || (op.dtypes & ops::Only(kFloat32)) == 0) continue;
    for (const char* text : op.samples) {
      SCOPED_TRACE(absl::StrCat(op.name, " ", text));
      const absl::Status status = Guarded([&] {
        const Sample sample = ParseSample(text, kFloat32).value();
        if (sample.kink) return;
        Case test = MakeCase(op, op.name, sample);
        compared += ExpectEachWayAsLoop(test.graph, test.fed);
        if (!Differentiable(op, sample, RunReference(test.graph, test.fed))) return;
        const Graph gradient = GradientGraph(test.graph, test.fed);
        compared += ExpectEachWayAsLoop(gradient, test.fed);
      });
      EXPECT_TRUE(status.ok()) << status;
    }
  }
  EXPECT_GT(compared, 1000);
}

TEST(Map, TakesNoMoreLinesForMoreItems) {
  for (const auto& [name, text] : std::initializer_list<std::pair<const char*, const char*>>{
           {"matmul", "[3,4] [4,5]"},
           {"conv", "[1,2,5,5] [3,2,3,3] [3]"},
           {"layer_norm", "[3,8] [8] [8]"},
           {"attention", "[2,5,4] [2,5,4] [2,5,4]"},
           {"lstm", "[4,1,3] [1,8,3] [1,8,2]"}}) {
    const ops::Op& op = *ops::BuiltinOps().Find(name);
    Case test = MakeCase(op, name, *ParseSample(text, kFloat32));
    const auto graph = std::make_shared<Graph>(GradientGraph(test.graph, test.fed));
    const runtime::Mapping mapping = {graph->Find("x0"), runtime::AppendInput(*graph, "all")};
    const auto session = OrRefuse(
        runtime::Session::Create(graph, runtime::AppendMap(*graph, {mapping}, graph->outputs, 0)));
    const auto lines = [&](int64_t count) {
      test.fed["all"] = RandomTensor(Stacked(test.fed["x0"].type(), count), 1);
      std::vector<Tensor> inputs;
      for (const Leaf* leaf : session->inputs())
        inputs.push_back(test.fed[graph->NameOf(leaf->value)]);
      return std::ranges::count(session->Listing(inputs), '\n');
    };
    EXPECT_LE(lines(200), lines(20) + 8) << name;
  }
}

}  // namespace
}  // namespace flatgrad::testing
