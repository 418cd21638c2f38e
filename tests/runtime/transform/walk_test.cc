#include "runtime/transform/values/walk.h"

#include <gtest/gtest.h>

namespace flatgrad::runtime {
namespace {

// relu(permute(unsqueeze(Cast(order)))), in which three ops go by a synonym.
class WalkTest : public ::testing::Test {
 protected:
  Graph graph_;
  const ValueId order_ =
      graph_.AppendLeaf(LeafKind::kConstant, "order", Tensor::FromInts({kInt32, {2}}, {1, 0}));
  const ValueId cast_ = graph_.Append("Cast", {order_}, "cast", {{"dtype", kInt64}});
  const ValueId row_ = graph_.Append("unsqueeze", {cast_}, "row", {{"axes", 0}});
  const ValueId column_ = graph_.Append("permute", {row_, cast_}, "column");
  const ValueId result_ = graph_.Append("relu", {column_}, "result");
};

TEST_F(WalkTest, SkipsOpsByKindAndByMainName) {
  const Walk walk(graph_);
  EXPECT_EQ(walk.Skip(result_, {OpKind::kRearrangement}), result_);
  EXPECT_EQ(walk.Skip(result_, {OpKind::kActivation, OpKind::kSameOrder}), column_);
  EXPECT_EQ(walk.Skip(result_, {OpKind::kActivation, "transpose", OpKind::kReshape}), cast_);
  EXPECT_EQ(walk.Skip(result_, {"relu", OpKind::kRearrangement}), order_);
}

TEST_F(WalkTest, SeesAStoredTensorThroughATransposeOnlyIfAsked) {
  const Walk walk(graph_);
  EXPECT_EQ(walk.StoredBehind(row_), graph_.FindLeaf(order_));
  EXPECT_EQ(walk.StoredBehind(column_), nullptr);
  EXPECT_EQ(walk.StoredBehind(column_, OpKind::kRearrangement), graph_.FindLeaf(order_));
  EXPECT_EQ(walk.ListOf(graph_.nodes[walk.IndexOf(column_)], "permutation"), (Ints{1, 0}));
}

TEST_F(WalkTest, StopsAtAFunctionThatHasTheNameOfAnOp) {
  graph_.functions.emplace_back().name = "unsqueeze";
  EXPECT_EQ(Walk(graph_).Skip(column_, {OpKind::kRearrangement}), row_);
}

}  // namespace
}  // namespace flatgrad::runtime
