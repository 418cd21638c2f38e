// What the ops' samples are too small or too plain to reach: fused kernels and packed constants
// inside plans, and the copies that plans must not make.
#include <cmath>
#include <limits>

#include "gmock/gmock.h"
#include "tests/ops/families/plan_check.h"

namespace flatgrad::runtime {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Not;

using Products = PlanCheck;

TEST_F(Products, AConstantMatrixIsPackedBeforeTheRun) {
  for (const bool transposed : {false, true}) {
    builder_.Constant("w", Random(transposed ? Shape{70, 450} : Shape{450, 70}));
    builder_.Apply("matmul", {Feed("x", Random({3, 20, 450})), "w"}, "y",
                   {{"transpose_b", transposed}});
    EXPECT_THAT(Check({"y"}), ElementsAre("packed_matmul"));
  }
}

TEST_F(Products, WeightsThatFitSixteenBitsAreReadInSixteen) {
  for (const DType half : {kFloat16, kBFloat16}) {
    for (const DType stored : {half, kFloat32}) {
      const Tensor halves = Tensor::FromDoubles({half, {450, 70}}, Random({450, 70}).ToDoubles());
      builder_.Constant("w", Tensor::FromDoubles({stored, {450, 70}}, halves.ToDoubles()));
      builder_.Apply("matmul", {Feed("x", Random({450})), "w"}, "y");
      EXPECT_THAT(Check({"y"}, {"x"}), ElementsAre("coded_matmul", "coded_matmul"));
    }
  }
}

TEST_F(Products, OneWeightThatNeedsMoreBitsKeepsThemAll) {
  // Past bfloat16's digits, and then past float16's digits, its largest and its smallest.
  for (const double last : {1 + 0x1p-11, 65536.0 + 256, 0x1p-24 + 0x1p-33}) {
    Tensor w = Tensor::Zeros({kFloat32, {45, 70}});
    w.Set(w.size() - 1, last);
    builder_.Constant("w", w);
    builder_.Apply("matmul", {Feed("x", Random({45})), "w"}, "y");
    EXPECT_THAT(Check({"y"}), ElementsAre("packed_matmul"));
  }
}

TEST_F(Products, BlocksOfCodesAreNeverFloatsForALayerOrItsPartner) {
  Tensor codes = Tensor::Uninitialized({kUInt8, {70, 3, 16}});
  for (int64_t i = 0; i < codes.size(); ++i) codes.Set(i, static_cast<double>(i * i % 251));
  builder_.Constant("codes", codes);
  builder_.Constant("scales", Random({70, 3}));
  builder_.Apply("dequantize_blocks", {"codes", "scales"}, "w",
                 {{"block_size", 32}, {"length", 90}});
  builder_.Apply("matmul", {Feed("x", Random({2, 5, 90})), "w"}, "y", {{"transpose_b", true}});
  EXPECT_THAT(Check({"y"}, {"x"}), ElementsAre("coded_matmul", "coded_matmul"));
}

TEST_F(Products, NorAreBytesWithAScaleForEachColumn) {
  for (const DType dtype : {kInt8, kUInt8}) {
    Tensor bytes = Tensor::Uninitialized({dtype, {90, 70}});
    for (int64_t i = 0; i < bytes.size(); ++i)
      bytes.Set(i, static_cast<double>(i * i % 251 - (dtype == kInt8 ? 125 : 0)));
    builder_.Constant("bytes", bytes);
    builder_.Constant("scales", Random({70}));
    builder_.Constant("zeros", Random({70}, 99).Cast(dtype));
    builder_.Apply("dequantize", {"bytes", "scales", "zeros"}, "w");
    builder_.Apply("matmul", {Feed("x", Random({2, 5, 90})), "w"}, "y");
    EXPECT_THAT(Check({"y"}, {"x"}), ElementsAre("coded_matmul", "coded_matmul"));
  }
}

TEST_F(Products, ABatchedLayerWithTransposedWeightsIsThreeProductsAndNoCopy) {
  builder_.Apply("transpose", {Feed("w", Random({7, 9}))}, "flipped");
  builder_.Apply("matmul", {Feed("x", Random({4, 5, 9})), "flipped"}, "y");
  EXPECT_THAT(Check({"y"}, {"x", "w"}), ElementsAre("matmul", "matmul", "matmul"));
}

TEST_F(Products, EinsumMultipliesAChainWithoutAnOuterProduct) {
  builder_.Apply("einsum",
                 {Feed("a", Random({9, 8})), Feed("c", Random({7, 6})), Feed("b", Random({8, 7}))},
                 "y", {{"equation", "ij,kl,jk->il"}});
  EXPECT_THAT(Check({"y"}), ElementsAre("matmul", "matmul"));
}

TEST_F(Products, FusedLayersMatchTheirDefinitionAndIgnorePadding) {
  struct Kind {
    const char* op;
    int64_t gates;
    Attrs attrs;
  };
  for (Kind kind :
       {Kind{"rnn", 1}, {"gru", 3}, {"gru", 3, {{"linear_before_reset", 1}}}, {"lstm", 4}}) {
    SCOPED_TRACE(kind.op + kind.attrs.ToString());
    kind.attrs.Set("direction", "bidirectional");
    kind.attrs.Set("layout", 1);
    const int64_t width = kind.gates * 19;
    Tensor x = Random({3, 4, 5});
    x.Set(x.size() - 1, std::numeric_limits<double>::quiet_NaN());
    Feed("x", x);
    Feed("w", Random({2, width, 5}));
    Feed("r", Random({2, width, 19}, 0.3));
    Feed("b", Random({2, 2 * width}));
    Feed("lengths", Tensor::FromInts({kInt32, {3}}, {4, 0, 2}));
    Feed("h", Random({3, 2, 19}));
    std::vector<std::string> wrt = {"x", "w", "r", "b", "h"};
    std::vector<std::string> results = {"y", "y_h"};
    if (kind.gates == 4) {
      wrt.push_back(Feed("c", Random({3, 2, 19})));
      results.emplace_back("y_c");
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h", "c"}, {"y", "y_h", "y_c"},
                       kind.attrs);
    } else {
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h"}, {"y", "y_h"}, kind.attrs);
    }
    const std::vector<std::string> kernels = Check(results, wrt);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence"), 2);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence_bp"), 2);
  }
}

TEST_F(Products, ConstantRecurrentWeightsArePackedBeforeTheRun) {
  builder_.Constant("r", Random({1, 24, 6}));
  builder_.AddNode("lstm", {Feed("x", Random({4, 3, 5})), Feed("w", Random({1, 24, 5})), "r"},
                   {"", "y_h"});
  const std::vector<std::string> kernels = Check({"y_h"}, {"x", "w"});
  EXPECT_THAT(kernels, Contains("recurrence_bp"));
  EXPECT_THAT(kernels, Not(Contains("pack_gates")));
}

TEST_F(Products, ALongRecurrenceNeverStoresItsInputsProduct) {
  builder_.AddNode("lstm",
                   {Feed("x", Random({16, 128, 3})), Feed("w", Random({1, 256, 3})),
                    Feed("r", Random({1, 256, 64}, 0.1)), Feed("b", Random({1, 512}))},
                   {"y"});
  EXPECT_THAT(Check({"y"}), Each(Not("matmul")));
}

TEST_F(Products, AttentionOverTransposedHeadsMakesNoCopy) {
  const Attrs swap = {{"permutation", Ints{0, 2, 1, 3}}};
  for (const std::string name : {"q", "k", "v"}) {
    builder_.Apply("transpose", {Feed(name, Random({2, 9, 3, 5}))}, name + "_heads", swap);
  }
  builder_.Apply("transpose", {builder_.Apply("attention", {"q_heads", "k_heads", "v_heads"})}, "y",
                 swap);
  EXPECT_THAT(Check({"y"}, {"q", "k", "v"}), ElementsAre("attention", "attention_bp"));
}

TEST_F(Products, LongAttentionWithSharedKeysAndALearnedMaskMatchesItsDefinition) {
  builder_.Apply("attention",
                 {Feed("q", Random({2, 130, 4})), Feed("k", Random({270, 4})),
                  Feed("v", Random({1, 270, 3})), Feed("mask", Random({270}))},
                 "y");
  EXPECT_THAT(Check({"y"}, {"q", "k", "v", "mask"}), Each(Not("matmul")));
}

}  // namespace
}  // namespace flatgrad::runtime
