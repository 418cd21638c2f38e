// Graphs that round to bytes and scale them back run on the bytes. Scales are powers of two, so the
// reference evaluator's floats are exact, and a plan must give the very same numbers.
#include <gmock/gmock.h>

#include "absl/strings/str_join.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

class Quantized : public ::testing::TestWithParam<DType> {
 protected:
  std::string Apply(absl::string_view op, GraphBuilder::Names inputs, Attrs attrs = {}) {
    return builder_.Apply(op, inputs, "", std::move(attrs));
  }
  std::string Stored(Tensor value) {
    return builder_.Constant(absl::StrCat("c", ++names_), std::move(value));
  }
  std::string Number(double value) { return Stored(Tensor::Scalar(kFloat32, value)); }
  std::string Zero() { return Stored(Tensor::Scalar(GetParam(), Level(115))); }
  static double Level(double from_lowest) { return from_lowest - (GetParam() == kInt8 ? 128 : 0); }

  std::string Fed(const TensorType& type, double low, double high) {
    const std::string name = absl::StrCat("x", ++names_);
    fed_[name] = RandomTensor(type, names_, low, high);
    return builder_.Input(name);
  }
  std::string Bytes(const Shape& shape) { return Fed({GetParam(), shape}, Level(0), Level(255)); }
  std::string Input(const Shape& shape, double scale = 0.125) {
    return Apply("dequantize", {Bytes(shape), Number(scale), Zero()});
  }
  // Channels-last behind a transpose, as a layer leaves them.
  std::string Images(const Shape& shape) {
    return Apply("transpose", {Input({shape[0], shape[2], shape[3], shape[1]})},
                 {{"permutation", Ints{0, 3, 1, 2}}});
  }

  // With a scale and a zero point for each place on the axis.
  std::string Weights(const Shape& shape, int axis) {
    Tensor scales = Tensor::Zeros({kFloat32, {shape[axis]}});
    for (int i = 0; i < scales.size(); ++i) scales.Set(i, 1.0 / (64 << i % 3));
    return Apply("dequantize",
                 {Stored(RandomTensor({kInt8, shape}, 1, -128, 127)), Stored(scales),
                  Stored(RandomTensor({kInt8, scales.shape()}, 2, -3, 3))},
                 {{"axis", axis}});
  }
  std::string Bias(int64_t count) {
    return Apply("dequantize",
                 {Stored(RandomTensor({kInt32, {count}}, 3, -999, 999)), Number(1.0 / 512)});
  }
  std::string Round(const std::string& x, double scale = 0.5) {
    return Apply("quantize", {x, Number(scale), Zero()});
  }
  std::string Fake(const std::string& x, double scale = 0.5) {
    return Apply("fake_quantize", {x, Number(scale), Zero()});
  }

  // The names of the plan's steps, with "region" for one that has no kernel and "+" for an
  // epilogue.
  std::string Steps(const std::string& output, bool gradient = false) {
    builder_.Output(output);
    Graph graph = Built(std::exchange(builder_, GraphBuilder()));
    if (gradient) graph = GradientGraph(graph, fed_);
    ExpectPlanMatchesReference(graph, fed_, gradient ? 1e-4 : 0);
    const auto session =
        OrRefuse(runtime::Session::Create(std::make_shared<Graph>(graph), graph.outputs));
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs()) inputs.push_back(fed_.at(graph.NameOf(leaf->value)));
    fed_.clear();
    const auto plan = OrRefuse(session->PlanFor(inputs));
    constant_bytes_ = 0;
    for (const Tensor& constant : OnCpu(*plan).constants) constant_bytes_ += constant.bytes();
    return absl::StrJoin(OnCpu(*plan).steps, " ", [](std::string* text, const cpu::Step& step) {
      absl::StrAppend(text, step.primitive ? step.primitive->name() : "region",
                      step.primitive && !step.region.empty() ? "+" : "");
    });
  }
  std::string Flat(const std::string& images) {
    return Apply("transpose", {images}, {{"permutation", Ints{0, 2, 3, 1}}});
  }

  GraphBuilder builder_;
  NamedTensors fed_;
  int names_ = 0;
  int64_t constant_bytes_ = 0;
};

TEST_P(Quantized, ALayerTakesABorderOfZerosAsItsPadding) {
  const std::string x =
      Apply("pad", {Flat(Images({2, 16, 20, 21}))}, {{"pads", Ints{0, 0, 2, 0, 0, 1, 1, 0}}});
  const std::string images =
      Apply("transpose", {Fake(x, 0.125)}, {{"permutation", Ints{0, 3, 1, 2}}});
  const std::string y = Apply("conv", {images, Weights({19, 16, 3, 3}, 0)}, {{"strides", Ints{2}}});
  EXPECT_EQ(Steps(Flat(Round(y))), "packed_byte_conv");
}

TEST_P(Quantized, AGatherReadsATablesBytes) {
  for (const int axis : {0, 1}) {
    Steps(Apply("gather", {Weights({500, 40}, axis), Fed({kInt64, {3, 2}}, -500, 499)}));
    EXPECT_EQ(constant_bytes_ < 2 * 500 * 40, axis == 0);
  }
  EXPECT_EQ(Steps(Round(Apply("gather", {Input({9, 21}), Fed({kInt64, {5}}, 0, 20)}, {{"axis", 1}}),
                        0.125)),
            "take");
}

TEST_P(Quantized, ALayerTakesItsBiasItsClipAndItsRounding) {
  const std::string y = Apply("conv", {Images({2, 5, 6, 7}), Weights({19, 5, 3, 3}, 0), Bias(19)},
                              {{"pads", Ints{1}}});
  EXPECT_EQ(Steps(Flat(Round(Apply("clip", {y, Number(-7.3), Number(20)})))), "packed_byte_conv");
  EXPECT_EQ(
      Steps(Round(Apply("relu", {Apply("gemm", {Input({9, 21}), Weights({40, 21}, 0), Bias(40)},
                                       {{"transpose_b", true}, {"alpha", -2.0}})}))),
      "packed_byte_matmul");
}

TEST_P(Quantized, ALayerTakesTheFactorsAndShiftsOfANorm) {
  const std::string y = Apply("conv", {Images({1, 5, 6, 7}), Weights({40, 5, 1, 1}, 0), Bias(40)});
  const std::string variances = Stored(RandomTensor({kInt8, {40}}, 1, 4, 4).Cast(kFloat32));
  const std::string normed =
      Apply("batch_norm", {y, variances, Bias(40), Bias(40), variances}, {{"epsilon", 0.0}});
  EXPECT_EQ(Steps(Flat(Round(Apply("relu", {normed})))), "packed_byte_matmul");
}

TEST_P(Quantized, GroupsAndSeveralFiltersForEachChannelStayInBytes) {
  for (const Shape& w :
       {Shape{6, 1, 3, 3}, Shape{12, 1, 3, 2}, Shape{9, 2, 3, 3}, Shape{120, 1, 1, 2}}) {
    const std::string y = Apply("conv", {Images({2, 6, 5, 4}), Weights(w, 0)},
                                {{"group", 6 / w[1]}, {"pads", Ints{1}}});
    EXPECT_THAT(Steps(Flat(Round(y))), ::testing::EndsWith("packed_byte_conv"));
  }
}

TEST_P(Quantized, ALayerScalesItsFloatResultAndAddsItsBias) {
  const auto product = [&] { return Apply("matmul", {Input({2, 9, 21}), Weights({21, 70}, 1)}); };
  EXPECT_EQ(Steps(Apply("add", {Bias(70), product()})), "packed_byte_matmul");
  EXPECT_EQ(Steps(Apply("add", {product(), Input({2, 9, 70})})), "packed_byte_matmul+");
  EXPECT_EQ(Steps(Apply("multiply", {Apply("add", {product(), Number(3)}), Bias(70)})),
            "packed_byte_matmul+");
}

TEST_P(Quantized, ALayerTakesInTheStepsOnBytesThatAloneReadIt) {
  const auto layer = [&] { return Fake(Apply("matmul", {Input({150, 9}), Weights({9, 70}, 1)})); };
  const std::string biased = Fake(Apply("add", {Input({70}), layer()}));
  const std::string sum =
      Fake(Apply("add", {Input({150, 70}), Fake(Apply("abs", {biased}), 1)}), 1);
  EXPECT_EQ(Steps(Apply("reduce_sum", {sum}, {{"axes", 0}})), "packed_byte_matmul+");

  const std::string shared = layer();
  builder_.Output(shared);
  EXPECT_THAT(Steps(Round(Apply("abs", {shared}), 1)),
              ::testing::EndsWith("packed_byte_matmul+ look_up_bytes"));
}

TEST_P(Quantized, StacksOfComputedMatricesArePackedOnEachRun) {
  const std::string keys =
      Apply("transpose", {Input({3, 7, 10})}, {{"permutation", Ints{0, 2, 1}}});
  EXPECT_EQ(Steps(Round(Apply("matmul", {Input({1, 3, 13, 10}), keys}), 8)),
            "pack_bytes packed_byte_matmul");
}

TEST_P(Quantized, WeightsThatBroadcastAreNotRepeated) {
  Steps(Round(Apply("matmul", {Input({50, 1, 3, 2, 64}), Weights({2, 3, 64, 16}, 3)})));
  EXPECT_LT(constant_bytes_, 2 * (2 * 3 * 64 * 16));
}

TEST_P(Quantized, AScaleAlongTheDepthOrAZeroPointThatIsNoByteStaysInFloats) {
  EXPECT_THAT(Steps(Round(Apply("matmul", {Input({9, 11}), Weights({11, 40}, 0)}))),
              Not(HasSubstr("byte_matmul")));
  for (const double zero : {0.5, 300.0}) {
    const std::string x =
        Apply("subtract", {Apply("cast", {Bytes({9, 11})}, {{"dtype", kFloat32}}), Number(zero)});
    EXPECT_THAT(Steps(Apply("matmul", {x, Weights({11, 40}, 1)})), Not(HasSubstr("byte_matmul")));
  }
}

TEST_P(Quantized, AnyFunctionOfOneTensorIsOneTable) {
  const std::string x = Input({5, 67});
  EXPECT_EQ(Steps(Round(Apply("multiply", {x, Fake(Apply("abs", {x}), 4)}), 2)), "look_up_bytes");
}

TEST_P(Quantized, SumsAndProductsOfTwoTensorsAreOneStep) {
  EXPECT_EQ(Steps(Round(Apply("relu", {Apply("add", {Input({3, 9000}), Input({3, 9000}, 0.25)})}))),
            "add_bytes");
  EXPECT_EQ(Steps(Round(Apply("subtract", {Input({70}), Input({300, 70}, 0.25)}))), "add_bytes");
  EXPECT_EQ(Steps(Round(Apply("multiply", {Input({2, 5, 4, 33}), Input({2, 1, 1, 33})}), 2)),
            "multiply_bytes");
  EXPECT_EQ(Steps(Round(Apply("add", {Input({6, 1}), Input({1, 9})}))), "region region add_bytes");
}

TEST_P(Quantized, PoolsJoinsAndViewsPassTheBytesOn) {
  const std::string pooled = Apply("max_pool", {Images({1, 8, 48, 48})},
                                   {{"kernel_shape", Ints{2}}, {"strides", Ints{2}}});
  const std::string joined =
      Apply("concat", {Fake(pooled, 0.125), Images({1, 5, 24, 24})}, {{"axis", 1}});
  const std::string cut =
      Apply("slice", {Fake(joined, 0.125), Stored(Tensor::FromInts({kInt64, {2}}, {2, 1})),
                      Stored(Tensor::FromInts({kInt64, {2}}, {11, 20})),
                      Stored(Tensor::FromInts({kInt64, {2}}, {1, 2}))});
  const std::string steps = Steps(Flat(Round(Apply("conv", {cut, Weights({4, 9, 2, 2}, 0)}))));
  EXPECT_THAT(steps, ::testing::AllOf(HasSubstr("byte_window_max"), Not(HasSubstr("quantize")),
                                      ::testing::EndsWith("packed_byte_conv")));
}

TEST_P(Quantized, IntegerProductsTakeAnyZeroPointsThatBroadcast) {
  for (const auto& [a_zero, b_zero] :
       {std::pair<Shape, Shape>{{}, {5}}, {{7}, {}}, {{2, 7, 1}, {2, 1, 5}}}) {
    const std::string a = Bytes({2, 7, 9});
    const std::string b = Bytes({2, 9, 5});
    const std::string zeros[] = {Bytes(a_zero), Bytes(b_zero)};
    const auto centred = [&](const std::string& x, const std::string& zero) {
      return Apply("subtract", {Apply("cast", {x}, {{"dtype", kInt32}}), zero});
    };
    const std::string by_row =
        a_zero.size() == 1 ? Apply("expand_dims", {zeros[0]}, {{"axes", 1}}) : zeros[0];
    builder_.Output(Apply("matmul_integer", {a, b, zeros[0], zeros[1]}));
    builder_.Output(Apply("matmul", {centred(a, by_row), centred(b, zeros[1])}));
    const std::vector<Tensor> results =
        RunPlan(Built(std::exchange(builder_, GraphBuilder())), std::exchange(fed_, {}));
    EXPECT_TRUE(results[0].Identical(results[1]));
  }
}

TEST_P(Quantized, AGradientPassesWithNoFloatCopyOfTheFilters) {
  const std::string x = Fake(Fed({kFloat32, {1, 32, 5, 5}}, -20, 20), 0.125);
  const std::string y = Apply("conv", {x, Weights({64, 32, 3, 3}, 0)}, {{"pads", Ints{1}}});
  EXPECT_THAT(Steps(Fake(y, 1), /*gradient=*/true), HasSubstr("packed_byte_conv"));
  EXPECT_LT(constant_bytes_, 3 * 64 * 32 * 9);
}

INSTANTIATE_TEST_SUITE_P(Signs, Quantized, ::testing::Values(kUInt8, kInt8));

}  // namespace
}  // namespace flatgrad::testing
