// The GPU's kernels and its use of the libraries, on the shapes that choose each of their ways.
#include <cmath>

#include "tests/backends/cuda/helpers.h"
#include "tests/support/uses.h"

namespace flatgrad::testing {
namespace {

using runtime::Precision;

class GpuKernels : public GpuTest {
 protected:
  GpuKernels() { settings_.keeps_buffers_apart = true; }

  void CheckUses(absl::Span<const Use> uses, DType dtype = kFloat32, Feed feed = Feed::kPlain,
                 double tolerance = 0) {
    for (const Use& use : uses) {
      ForValuesAndGradients(use, dtype, feed, [&](const Graph& graph, const NamedTensors& fed) {
        const cuda::GpuExecutable& plan = Check(graph, fed, tolerance);
        EXPECT_EQ(StepsWith(plan, "on the host"), 0);
        library_steps_ += StepsWith(plan, "by the library");
      });
    }
  }
  void PreferLibraries() {
    settings_.library_product_flops = settings_.library_convolution_flops = 0;
  }
  // The stand-in for the libraries can be told to find no algorithm.
  static bool LibrariesRefuse() { return secure_getenv("STANDIN_REFUSE") != nullptr; }

  int library_steps_ = 0;
};

double RelativeError(const Tensor& got, const Tensor& want) {
  double error = 0;
  double size = 0;
  for (int64_t at = 0; at < want.size(); ++at) {
    error = std::hypot(error, got.DoubleAt(at) - want.DoubleAt(at));
    size = std::hypot(size, want.DoubleAt(at));
  }
  return error / size;
}

constexpr Use kLayers[] = {
    {"matmul", "[40,36] [36,52]"},
    {"matmul", "[3,1,9,21] [2,33,21] transpose_b=true"},
    {"conv", "[2,5,9,8] [6,5,3,2] [6] pads=[1,0,2,1] strides=[2,1] dilations=[1,2]"},
    {"conv", "[2,6,11] [9,2,4] group=3 strides=[3]"},
    {"conv_transpose", "[1,3,2,3,4] [3,2,2,2,3] strides=[2,1,2]"},
};

TEST_F(GpuKernels, TilesMultiplyAndConvolve) {
  CheckUses(kLayers);
  CheckUses({{"matmul", "[5,3000] [3000,8]"},
             {"conv", "[6,1,40,40] [2,1,3,3]"},
             {"conv", "[2,4,7,7] [8,1,3,3] group=4 strides=[2,2] pads=[1,1,1,1]"}});
  CheckUses({{"matmul", "[9,70] [70,12]"}}, kFloat64, Feed::kStrided);
  CheckUses({{"matmul", "int8[9,70]~-128..127 int8[70,12]~-128..127"}});
  EXPECT_EQ(library_steps_, 0);
}

TEST_F(GpuKernels, LibrariesTakeTheLargeLayers) {
  PreferLibraries();
  CheckUses(kLayers);
  CheckUses({kLayers[1], kLayers[2]}, kFloat64, Feed::kStrided);
  EXPECT_EQ(library_steps_, LibrariesRefuse() ? 0 : 21);
}

TEST_F(GpuKernels, NarrowPrecisionsRoundOnlyALittle) {
  PreferLibraries();
  for (const auto& [precision, tolerance] :
       {std::pair(Precision::kTf32, 4e-3), {Precision::kBrainFloat, 3e-2}}) {
    settings_.precision = precision;
    CheckUses({kLayers[0], kLayers[2]}, kFloat32, Feed::kPlain, tolerance);
  }
  // 1 + 2^-9 is 1 in bfloat16.
  fed_ = {{"a", Tensor::FromDoubles({kFloat32, {1, 1}}, {1 + 0x1p-9})}};
  Start(Finish({Apply("matmul", {builder_.Input("a"), "a"})}));
  EXPECT_EQ(Run(fed_)[0].DoubleAt(0), 1);
}

TEST_F(GpuKernels, TheLibraryAddsTheBiasAndTheResidualAndRectifies) {
  PreferLibraries();
  const std::string sum = Apply(
      "add", {Apply("matmul", {Input("x", {12, 20}), Input("w", {20, 8})}), Input("bias", {8})});
  const cuda::GpuExecutable& plan =
      Check(Finish({Apply("relu", {Apply("add", {Input("skip", {12, 8}), sum})})}), fed_);
  EXPECT_EQ(plan.list.steps.size(), 1);
}

TEST_F(GpuKernels, ReductionsFoldAnyAxesInOnePassOrTwo) {
  CheckUses({{"reduce_sum", "[70000]"},
             {"reduce_sum", "[3,20000] axes=[1]"},
             {"reduce_max", "[2100,12] axes=[0]"},
             {"reduce_sum", "[6,5,44] axes=[0,2]"},
             {"reduce_min", "int64[7,300,3]~-99..99 axes=[1]"}});
}

TEST_F(GpuKernels, OneRegionSumsItsRowsItsColumnsAndItsWhole) {
  const std::string y = Apply("tanh", {Input("x", {600, 36})});
  Check(Finish({Apply("reduce_sum", {y}, {{"axes", Ints{0}}}),
                Apply("reduce_sum", {y}, {{"axes", Ints{1}}}), Apply("reduce_sum", {y})}),
        fed_);
}

TEST_F(GpuKernels, TransposesWalkInSquares) {
  CheckUses({{"transpose", "[3,40,64] permutation=[0,2,1]"}, {"transpose", "float16[49,6]"}});
}

TEST_F(GpuKernels, RowsOfAnyLengthAreNormalised) {
  CheckUses({{"softmax", "[37,10]"},
             {"log_softmax", "[3,1100]"},
             {"softmax_cross_entropy", "[30,12] int64[30]~0..11 ignore_index=7"},
             {"layer_norm", "[9,300] [300] [300]"},
             {"rms_norm", "[70,5]"},
             {"argmin", "[3,700,2] axis=1"},
             {"cumsum", "[2,5000] axis=1 reverse=true"}});
}

TEST_F(GpuKernels, WindowsPoolInBothLayouts) {
  const Use uses[] = {
      {"max_pool", "[2,3,9,8] kernel_shape=[3,2] strides=[2,1] pads=[1,1,1,0] dilations=[1,2]"},
      {"average_pool", "[2,3,11] kernel_shape=[3] strides=[2]"}};
  CheckUses(uses);
  const std::string images =
      Apply("transpose", {Input("x", {2, 7, 6, 3})}, {{"permutation", Ints{0, 3, 1, 2}}});
  Check(Finish({Apply("max_pool", {images}, {{"kernel_shape", Ints{2, 3}}})}, /*gradient=*/true),
        fed_);
}

TEST_F(GpuKernels, UpdatesThatMeetAreCombinedInTheirOrder) {
  CheckUses({{"gather", "[50,8] int64[1300]~-50..49"},
             {"gather_elements", "[2,9,3] int64[2,200,3]~0..8 axis=1"},
             {"gather_nd", "[9,8,3] int64[50,2]~0..7"},
             {"scatter_elements", "[5,3] int64[300,3]~0..4 [300,3] kink"}});
}

TEST_F(GpuKernels, RecurrencesTakeAKernelForEachStep) {
  CheckUses(
      {{"lstm",
        "[3,9,7] [1,80,7]~-0.5..0.5 [1,80,20]~-0.3..0.3 [1,160] int64[9]~0..3 [1,9,20] [1,9,20]"},
       {"gru",
        R"([3,2,4] [2,15,4]~-0.5..0.5 [2,15,5]~-0.3..0.3 [2,30] int64[2]{3,1} direction="bidirectional")"},
       {"gru", "[3,2,4] [1,15,4]~-0.5..0.5 [1,15,5]~-0.3..0.3 [1,30] linear_before_reset=true"},
       {"rnn", "[3,2,4] [1,5,4]~-0.5..0.5 [1,5,5]~-0.3..0.3"}});
}

TEST_F(GpuKernels, AttentionKeepsWhatIsHiddenFromAQuery) {
  CheckUses({{"attention", "[2,7,4] [2,12,4] [2,12,3] [7,12]"},
             {"attention", "[2,2,9,4] [2,1,9,4] [2,1,9,4] bool[9,9]~0..1 causal=true"}});
  const std::string y =
      Apply("attention", {Input("q", {16, 8}), Input("k", {16, 8}), Input("v", {16, 8})},
            {{"causal", true}});
  fed_.at("v").Set(127, NAN);
  const Graph graph = Finish({y});
  for (const Precision precision : {Precision::kFull, Precision::kBrainFloat}) {
    settings_.precision = precision;
    Start(graph);
    const Tensor result = Run(fed_)[0];
    EXPECT_TRUE(std::isnan(result.DoubleAt(127)));
    EXPECT_TRUE(Close(result, RunPlan(graph, fed_)[0], 3e-2));
  }
}

TEST_F(GpuKernels, AttentionInBfloat16StoresNoScores) {
  settings_.precision = Precision::kBrainFloat;
  if (settings_.gpu->architecture() < 80)
    GTEST_SKIP() << "this GPU has no bfloat16 in its tensor cores";
  for (const Use& use :
       {Use{"attention", "[2,1,140,40]~-1..1 [2,2,150,40]~-1..1 [2,2,150,40]~-1..1 causal=true"},
        {"attention", "[20,72]~-1..1 [35,72]~-1..1 [35,72]~-1..1 bool[20,35]~0..1"}}) {
    ForValuesAndGradients(use, kFloat32, Feed::kPlain,
                          [&](const Graph& graph, const NamedTensors& fed) {
                            Start(graph);
                            EXPECT_EQ(StepsWith(PlanFor(fed), "matmul"), 0);
                            const std::vector<Tensor> want = RunReference(graph, fed);
                            const std::vector<Tensor> got = Run(fed);
                            // Each of a few factors is off by up to 2^-8.
                            for (size_t index = 0; index < want.size(); ++index)
                              EXPECT_LT(RelativeError(got[index], want[index]), 6e-3) << index;
                          });
  }
}

TEST_F(GpuKernels, ImagesAreResizedSampledAndFolded) {
  CheckUses(
      {{"resize", R"([1,2,6,7] scales=[1,1,2.5,0.7] mode="linear")"},
       {"grid_sample", "[2,3,5,4] [2,6,3,2]~-1.4..1.4"},
       {"col2im", "[1,12,12] image_shape=[4,5] block_shape=[3,2] pads=[1,1,1,1] strides=[2,1]"}});
}

TEST_F(GpuKernels, RandomBitsAreTheHosts) {
  CheckUses({{"dropout", "[40,13] ratio=0.3 training=true"}});
}

TEST_F(GpuKernels, IndicesOf64BitsGiveTheSame) {
  settings_.wide_elements = 0;
  CheckUses({kLayers[1],
             kLayers[3],
             {"reduce_sum", "[6,5,44] axes=[0,2]"},
             {"gather", "[5,3] int64[300]~-5..4"},
             {"layer_norm", "[9,6]"},
             {"max_pool", "[1,2,9] kernel_shape=[3] strides=[2]"},
             {"cumsum", "[2,90] axis=1"}});
}

}  // namespace
}  // namespace flatgrad::testing
