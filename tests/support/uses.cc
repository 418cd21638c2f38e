#include "tests/support/uses.h"

#include "ops/language/registry.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

constexpr Use kLargeUses[] = {
    {"matmul", "[70,90] [90,130]"},
    {"matmul", "[3,2,17,40] [2,33,40] transpose_b=true"},
    {"matmul", "[3,90] bfloat16[90,130]"},
    {"matmul", "[70,90] float16[130,90] transpose_b=true"},
    {"conv", "[2,19,11,12] [34,19,3,3] [34] pads=[1,1,1,1]"},
    {"conv", "[2,20,9,9] [20,1,3,3] group=20 strides=[2,2]"},
    {"conv_transpose", "[1,17,6,5] [17,9,3,2] strides=[2,1]"},
    {"max_pool", "[2,19,13,14] kernel_shape=[3,3] strides=[2,2] pads=[1,1,1,1]"},
    {"average_pool", "[2,19,13,14] kernel_shape=[3,2]"},
    {"softmax", "[130,101]"},
    {"log_softmax", "[130,101]"},
    {"softmax_cross_entropy", "[130,101] int64[130]~0..100 ignore_index=7"},
    {"layer_norm", "[130,101] [101] [101]"},
    {"rms_norm", "[130,101]"},
    {"attention", "[2,70,9] [2,150,9] [2,150,17] [70,150]"},
    {"attention", "[1,130,8] [1,300,8] [1,300,8] bool[130,300]~0..1 causal=true"},
    {"lstm",
     "[5,9,7] [1,76,7]~-0.5..0.5 [1,76,19]~-0.3..0.3 [1,152] int64[9]~0..5 [1,9,19] [1,9,19]"},
    {"gru", R"([5,9,7] [2,57,7]~-0.5..0.5 [2,57,19]~-0.3..0.3 [2,114] direction="bidirectional")"},
    {"gru",
     "[5,9,7] [1,57,7]~-0.5..0.5 [1,57,19]~-0.3..0.3 [1,114] int64[9]~0..5 "
     "linear_before_reset=true"},
    {"rnn", "[5,9,7] [1,19,7]~-0.5..0.5 [1,19,19]~-0.3..0.3"},
    {"rnn", R"([3,2,7] [2,5,7] [2,5,5]~-0.3..0.3 direction="bidirectional" )"
            R"(activations=["ThresholdedRelu","LeakyRelu"])"},
    {"gru",
     R"([3,2,7] [1,15,7] [1,15,5]~-0.3..0.3 activations=["HardSigmoid","ScaledTanh"] clip=3)"},
    {"linear_attention",
     "[2,19,80] [2,19,40]~-0.3..0.3 [2,19,166] [2,2,20,83] [2,19,40]~-1..0 [2,19,2]~0..1 "
     "q_num_heads=4 kv_num_heads=2 outputs:2"},
    {"grouped_matmul", "[70,33] [5,33,41] int64[70,2]~0..3 [5,41]"},
    {"grouped_matmul", "[19,33] [3,41,33] int64[19,1]~0..2 transpose_b=true"},
    {"gather", "[50,70] int64[600]~-50..49"},
    {"gather_nd", "[9,8,3] int64[500,2]~0..7"},
    {"cumsum", "[3,40,300] axis=1 reverse=true"},
    {"top_k", "[30,400] k=9"},
    {"grid_sample", "[2,3,9,8] [2,30,21,2]~-1.4..1.4"},
    {"pad", R"([3,5,40,21] pads=[2,30,3,1] axes=[2,3] mode="reflect")"},
    {"col2im", "[2,18,147] image_shape=[13,20] block_shape=[3,2] pads=[1,1,1,1] strides=[2,1]"},
    {"max_roi_pool", "[1,270,9,8] [3,5]{0,0,0,7,8,0,2,3,4,11,0,-3,1,2,2} pooled_shape=[2,3]"},
    {"non_max_suppression", "[2,300,4] [2,3,300] int64[]{50} []{0.2} []{-1}"},
    {"dft", "[20,70,1] int64[]{90} onesided=true"},
    {"dft", "[20,33,2] onesided=true inverse=true"},
    {"tree_ensemble",
     "[150,2] int64[3,5]{0,0,0,1,2,1,3,0,-1,-2,1,1,0,1,-3} [3]~-1..1 int64[9]~-3..2 [3,4]"},
    {"argmin", "[5,30,40] axis=1"},
    {"onehot", "int64[9,7]~-50..50 int64[]{40} [2]{0,3} axis=1"},
    {"lookup", "int64[700]~-60..60 int64[90]~-50..50 [90] []"},
    {"matrix_determinant", "[3,23,23]~-0.6..0.6"},
    {"triangular_solve", "[70,70]~1..1.02 [70,90] use_adjoint=true"},
    {"lstsq", "[2,150,70] [150,5]"},
    {"ctc_loss", "int32[5,9]~1..6 [5,30,7] int32[5]~0..9 int32[5]~20..30"},
    {"resize", R"([1,5,20,30] scales=[1,1,2.5,0.7] mode="linear")"},
    {"grid_sample", "[2,70,9,8] [2,6,7,2]~-1.2..1.2"},
};

}  // namespace

absl::Span<const Use> LargeUses() { return kLargeUses; }

void ForValuesAndGradients(const Use& use, DType dtype, Feed feed, CheckGraph check) {
  SCOPED_TRACE(absl::StrCat(use.op, " ", use.sample, " in ", NameOf(dtype), ", fed in way ", feed));
  const absl::Status status = Guarded([&] {
    const ops::Op& op = *ops::BuiltinOps().Resolve(use.op).value().op;
    const std::optional<Sample> sample = ParseSample(use.sample, dtype);
    if (!sample) return;
    Case test = MakeCase(op, use.op, *sample, feed);
    check(test.graph, test.fed);
    if (!Differentiable(op, *sample, RunPlan(test.graph, test.fed))) return;
    const Graph gradient = GradientGraph(test.graph, test.fed);
    if (!gradient.outputs.empty()) check(gradient, test.fed);
  });
  EXPECT_TRUE(status.ok()) << status;
}

void ForEachRecordedUse(DType dtype, CheckGraph check) {
  for (const ops::Op& op : ops::BuiltinOps().ops()) {
    if (op.internal) continue;
    const auto taken = (op.dtypes & ops::Only(dtype)) != 0
                           ? dtype
                           : static_cast<DType>(std::countr_zero(op.dtypes));
    for (const char* sample : op.samples)
      ForValuesAndGradients({op.name.c_str(), sample}, taken, Feed::kPlain, check);
  }
}

}  // namespace flatgrad::testing
