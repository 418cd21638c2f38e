// Arrays that are updated in place: across calls, in loops, and on a loop's tape.
#include <gmock/gmock.h>

#include "runtime/execute/flow/var_patch.h"
#include "tests/runtime/execute/text_graphs.h"

namespace flatgrad::testing {
namespace {

using runtime::Donation;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Runs with output 0 in the memory of input 0, and returns what the plan allows.
std::vector<Donation> ExpectRightInOneBuffer(const Graph& graph) {
  const Tensor array = Random({30, 7});
  const Tensor at = Tensor::FromInts({kInt64, {2, 1}}, {4, 29});
  const std::vector<Tensor> want = RunReference(graph, {{"a", array}, {"at", at}});
  const auto session = Open(graph);
  std::vector<Tensor> got = {array};
  OrRefuse(session->Run({array, at}, got, {}, {{0, 0}}));
  EXPECT_EQ(got[0].data(), array.data());
  for (size_t i = 0; i < want.size(); ++i) EXPECT_TRUE(Close(got[i], want[i], 1e-12));
  return OrRefuse(session->PlanFor({array, at}))->donations;
}

TEST(Donation, IsAllowedWhereTheUpdateIsTheLastReader) {
  EXPECT_THAT(ExpectRightInOneBuffer(Function("", "a at",
                                              {"rows = gather_nd a at", "t = tanh rows",
                                               "b = scatter_nd a at t", "sum = reduce_sum b"},
                                              "b sum")),
              ElementsAre(Donation{0, 0}));
}

TEST(Donation, OtherwiseReadsACopy) {
  EXPECT_THAT(ExpectRightInOneBuffer(Function("", "a at",
                                              {"rows = gather_nd a at", "t = tanh rows",
                                               "b = scatter_nd a at t", "d = subtract b a"},
                                              "b d")),
              IsEmpty());
}

// a[i] = tanh(a[i] * a[i - 1]), so that each iteration's partner needs the array as it then was.
Graph RowByRow() {
  return Function("", "a n", {{"y = while n a", {{"body", "step"}, {"counter", true}}}}, "y",
                  {Function("step", "i a",
                            {"j = subtract i #1",
                             "row = gather a i",
                             "last = gather a j",
                             "p = multiply row last",
                             "t = tanh p",
                             {"at = reshape i", {{"shape", Ints{1}}}},
                             "b = scatter_nd a at t"},
                            "b")});
}

TEST(LoopsArray, IsUpdatedRowByRowToTheSecondOrder) {
  NamedTensors fed = {{"a", RandomTensor({kFloat64, {12, 37}}, 1, 1, 2)}, {"n", Count(12)}};
  const Tensor before = fed["a"].Clone();
  ExpectPlanMatchesReference(RowByRow(), fed, 1e-12);
  EXPECT_TRUE(fed["a"].Identical(before));
  const Graph gradient = GradientGraph(RowByRow(), fed);
  ExpectPlanMatchesReference(gradient, fed, 1e-9);
  ExpectGradientsMatchDifferences(gradient, fed);
}

TEST(VarPatch, HoldsOnlyWhatChangedAndGivesTheOlderArrayBack) {
  runtime::VarPool pool;
  const auto var_of = [&](const Tensor& tensor) {
    runtime::Var var = pool.Uninitialized(pool.Intern(tensor.type()));
    std::copy_n(tensor.data(), tensor.bytes(), var.data());
    return var;
  };
  const Tensor older = Random({1001});
  Tensor newer = older.Clone();
  for (const int64_t index : {0, 500, 1000}) newer.Set(index, 7);
  std::vector<int64_t> scratch;
  const runtime::Var kept = var_of(newer);
  const runtime::Var changes = ChangesBetween(pool, var_of(older), kept, scratch);
  ASSERT_TRUE(changes);
  EXPECT_LT(changes.type().byte_count, older.bytes() / 20);
  EXPECT_TRUE(Patched(pool, kept, changes).AsTensor().Identical(older));
  EXPECT_TRUE(kept.AsTensor().Identical(newer));
  EXPECT_FALSE(ChangesBetween(pool, var_of(Random({1001}, 2)), kept, scratch));
}

}  // namespace
}  // namespace flatgrad::testing
