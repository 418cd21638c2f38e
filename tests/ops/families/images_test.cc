// Convolution and pooling inside plans: packed weights, epilogues, and layouts between layers.
#include "gmock/gmock.h"
#include "tests/ops/families/plan_check.h"

namespace flatgrad::runtime {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Not;

class Images : public PlanCheck {
 protected:
  // A channels-last tensor that is fed, seen as the ops take it.
  std::string FeedChannelsLast(const std::string& name, const Shape& shape) {
    builder_.Apply("transpose", {Feed(name, Random(shape))}, name + "/first",
                   {{"permutation", Ints{0, 3, 1, 2}}});
    return name + "/first";
  }
};

TEST_F(Images, LayersFollowEachOtherWithoutACopyOrALoopBetweenThem) {
  builder_.Constant("w1", Random({24, 20, 3, 3}));
  builder_.Constant("w2", Random({9, 24, 2, 2}));
  builder_.Constant("bias", Random({24}));
  builder_.Apply("conv", {FeedChannelsLast("x", {2, 12, 12, 20}), "w1", "bias"}, "a",
                 {{"pads", 1}});
  builder_.Apply("relu", {"a"}, "b");
  builder_.Apply("max_pool", {"b"}, "c", {{"kernel_shape", 2}, {"strides", 2}});
  builder_.Apply("conv", {"c", "w2"}, "d", {{"strides", 2}});
  builder_.Apply("transpose", {"d"}, "y", {{"permutation", Ints{0, 2, 3, 1}}});
  EXPECT_THAT(Check({"y"}),
              ElementsAre("packed_conv_forward", "window_max", "packed_conv_forward"));
}

TEST_F(Images, APointwiseConvolutionIsAMatrixProduct) {
  builder_.Apply("conv", {FeedChannelsLast("x", {2, 5, 6, 7}), Feed("w", Random({9, 7, 1, 1}))},
                 "y");
  const std::vector<std::string> kernels = Check({"y"}, {"x", "w"});
  EXPECT_EQ(std::ranges::count(kernels, "matmul"), 3);
  EXPECT_THAT(kernels, Not(Contains(::testing::HasSubstr("conv"))));
}

TEST_F(Images, EveryKindOfLayerPassesGradientsThroughItsEpilogues) {
  std::vector<std::string> wrt = {Feed("x", Random({3, 2, 26, 22}))};
  std::string last = "x";
  const auto add_layer = [&](const char* op, const Shape& shape, int64_t filters,
                             const Attrs& attrs) {
    const std::string name = last + "'";
    const double bound =
        std::sqrt(3.0 * static_cast<double>(filters) / static_cast<double>(ElementCount(shape)));
    wrt.push_back(Feed(name + "w", Random(shape, bound)));
    wrt.push_back(Feed(name + "bias", Random({filters}, 0.1)));
    builder_.Apply(op, {last, name + "w", name + "bias"}, name + "sum", attrs);
    builder_.Apply("tanh", {name + "sum"}, name);
    last = name;
  };
  add_layer("conv", {5, 2, 5, 5}, 5, {{"pads", 2}});
  add_layer("conv", {36, 5, 3, 3}, 36, {{"pads", 1}, {"strides", 2}});
  add_layer("conv", {40, 36, 3, 3}, 40, {{"pads", 1}});
  add_layer("conv", {40, 1, 3, 3}, 40, {{"group", 40}, {"strides", 2}});
  add_layer("conv_transpose", {40, 3, 3, 2}, 6, {{"group", 2}, {"strides", 2}});
  builder_.Apply("average_pool", {last}, "y", {{"kernel_shape", 3}, {"pads", 1}});
  EXPECT_THAT(Check({"y"}, wrt), Contains("conv_weight_gradient"));
}

TEST_F(Images, TheGradientOfMaxPoolingFindsTheWinnersOnce) {
  builder_.Apply("max_pool", {Feed("x", Random({2, 11, 30, 31}))}, "y",
                 {{"kernel_shape", 3}, {"strides", 2}});
  EXPECT_EQ(std::ranges::count(Check({"y"}, {"x"}), "window_max"), 1);
}

}  // namespace
}  // namespace flatgrad::runtime
