#include "runtime/debug/corner.h"

#include "runtime/debug/numbers.h"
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
