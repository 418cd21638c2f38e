#include "runtime/debug/corner.h"

#include "absl/strings/substitute.h"
#include "runtime/debug/trace.h"
#include "tests/runtime/debug/checked.h"

namespace flatgrad::testing {
namespace {

Tensor Random(Shape shape, uint64_t key) {
  return RandomTensor({kFloat32, std::move(shape)}, key, -0.3, 0.3);
}

debug::Example CornerOfFirstNode(const Graph& graph, const debug::Tensors& operands) {
  const debug::NodeRunner runner(graph, {});
  const debug::Use use{&graph.nodes[0]};
  return CornerOf(runner, use, {operands, runner.Run(use, operands)}, 1 << 20);
}

TEST(Corner, ShortensTheAxesThatTheNodeDoesNotDependOn) {
  const Tensor table = Random({3000, 400}, 1);
  const Tensor last_row = Tensor::FromInts({kInt64, {1}}, {2999});
  const debug::Example corner =
      CornerOfFirstNode(Written("t i: y = gather t i: y"), {table, last_row});
  ASSERT_THAT(corner.results[0].shape(), ElementsAre(1, 131));
  EXPECT_EQ(corner.results[0].DoubleAt(130), table.DoubleAt(2999 * 400 + 130));
}

TEST(Corner, LeavesUsersCodeWhole) {
  Graph graph = Written("x: y = own x: y");
  graph.functions.push_back(Written("x: y = neg x: y", "own"));
  EXPECT_THAT(CornerOfFirstNode(graph, {Random({3000, 400}, 1)}).operands[0].shape(),
              ElementsAre(3000, 400));
}

TEST(Corner, LetsARecurrenceBeCheckedThatIsTooLongToWriteOut) {
  const CheckResult result =
      Checked(Written("x w r: y = lstm x w r: y"), {{"x", Random({100'001, 1, 2}, 1)},
                                                    {"w", Random({1, 12, 2}, 2)},
                                                    {"r", Random({1, 12, 3}, 3)}});
  EXPECT_THAT(result.faults, IsEmpty());
  EXPECT_EQ(result.verdicts.right, 3);
}

// Ten sums of outer products, whose values add up to far more than a trace keeps.
Graph Widening(const std::string& first) {
  std::string text = "x row: s0 = " + first;
  for (int at = 1; at <= 10; ++at) {
    absl::SubstituteAndAppend(
        &text, "; p$0 = multiply s$1 row; q$0 = sin p$0; s$0 = sum_like q$0 x", at, at - 1);
  }
  return Written(text + ": s10");
}

TEST(Thrift, LetsValuesGoAndGivesThemBackAsTheyWere) {
  const Graph graph = Widening("neg x");
  const debug::NodeRunner runner(graph, {});
  debug::Problem problem{&graph, debug::Tensors(graph.value_count()), graph.outputs};
  problem.wrt = {graph.Find("x"), graph.Find("row")};
  problem.leaves[problem.wrt[0]] = Random({1024, 1}, 1);
  problem.leaves[problem.wrt[1]] = Random({1024}, 2);
  const debug::Trace whole = Record(problem, runner);
  problem.is_thrifty = true;
  const debug::Trace lean =
      Record(problem, runner, [](const debug::Trace& trace, absl::Span<const int> steps) {
        for (const int step : steps) {
          for (const ValueId input : trace.steps[step].inputs)
            EXPECT_FALSE(trace.values[input].is_dropped);
        }
      });
  int64_t kept = 0;
  for (const debug::Value& value : lean.values) kept += value.is_dropped ? 0 : value.tensor.bytes();
  EXPECT_LT(kept, whole.stored_bytes / 100);
  for (size_t id = 0; id < whole.values.size(); ++id)
    EXPECT_TRUE(lean.values[id].tensor.Identical(whole.values[id].tensor)) << id;
}

TEST(Thrift, LeavesANanToBeFollowed) {
  Tensor x = RandomTensor({kFloat32, {1024, 1}}, 1, 1, 2);
  x.Set(700, 0);
  const Finding fault = OnlyFault(Widening("sqrt x"), {{"x", x}, {"row", Random({1024}, 2)}});
  EXPECT_EQ(fault.node + " " + fault.pass, "s0 backward");
  EXPECT_THAT(*fault.element, ElementsAre(700, 0));
}

TEST(Summary, OfALargeTensorIsThatOfItsNumbers) {
  Tensor tensor = RandomTensor({kFloat32, {3 * debug::kPieceElements + 5}}, 1, 2, 3);
  for (int64_t index = 0; index <= debug::kPieceElements; ++index) tensor.Set(index, NAN);
  const debug::Summary got = debug::Summarise(tensor);
  const debug::Summary want = debug::Summarise(tensor.ToDoubles());
  EXPECT_EQ(std::tie(got.least, got.most, got.non_finite),
            std::tie(want.least, want.most, want.non_finite));
  EXPECT_NEAR(got.norm, want.norm, 1e-9);
}

}  // namespace
}  // namespace flatgrad::testing
