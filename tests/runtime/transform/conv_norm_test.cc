#include <gmock/gmock.h>

#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "runtime/transform/recognise/recognise.h"
#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace flatgrad::testing {
namespace {

// Whether a convolution and a norm are joined. Either way, the result and the gradients of all the
// operands are those of the pieces.
bool Joins(int64_t side, bool has_bias, const Attrs& norm) {
  GraphBuilder builder;
  NamedTensors fed;
  const auto input = [&](const std::string& name, Shape shape, double least = -1) {
    fed[name] = RandomTensor({kFloat32, std::move(shape)}, fed.size(), least, 1);
    return builder.Input(name);
  };
  const std::string x = input("x", {2, 4, side, side});
  const std::string w = input("w", {6, 2, 3, 3});
  const Attrs window = {{"group", 2}, {"pads", Ints{1}}};
  const std::string z = has_bias ? builder.Apply("conv", {x, w, input("b", {6})}, "", window)
                                 : builder.Apply("conv", {x, w}, "", window);
  builder.Output(builder.Apply("batch_norm",
                               {z, input("scale", {6}), input("shift", {6}), input("mean", {6}),
                                input("variance", {6}, 0.3)},
                               "", norm));
  const Graph pieces = Built(std::move(builder));
  Graph joined = pieces;
  std::vector<ValueId> wrt;
  for (const Leaf& leaf : pieces.leaves) wrt.push_back(leaf.value);
  runtime::Recognise(joined, {}, wrt);
  EXPECT_TRUE(Close(RunPlan(joined, fed)[0], RunReference(pieces, fed)[0], 2e-5));

  NamedTensors same = fed;
  const Graph expected = GradientGraph(pieces, same);
  const Graph gradients = GradientGraph(joined, fed);
  const std::vector<Tensor> want = RunReference(expected, same);
  const std::vector<Tensor> got = RunPlan(gradients, fed);
  for (size_t index = 0; index < want.size(); ++index) {
    EXPECT_TRUE(Close(got[index], want[index], 2e-5)) << "gradient " << index;
  }
  return joined.nodes.back().op == "fused conv";
}

TEST(ConvNorm, MovesFixedStatisticsOntoTheWeights) {
  EXPECT_TRUE(Joins(7, false, {{"epsilon", 0.1}}));
  EXPECT_TRUE(Joins(7, true, {}));
}

TEST(ConvNorm, IsAsRightOnAResultSmallerThanTheWeights) { EXPECT_TRUE(Joins(2, true, {})); }

TEST(ConvNorm, LeavesANormThatTrainsOrRunsAlongAnotherAxis) {
  EXPECT_FALSE(Joins(7, false, {{"training", true}}));
  EXPECT_FALSE(Joins(6, false, {{"axis", 2}}));
}

}  // namespace
}  // namespace flatgrad::testing
