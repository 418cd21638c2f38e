// What every back end must pass: its results against those of the primitives' reference loops. To
// test a new one, add it to kBackends.
#include <gmock/gmock.h>

#include <filesystem>
#include <set>

#include "absl/strings/str_split.h"
#include "backends/reference/reference.h"
#include "ops/language/registry.h"
#include "runtime/execute/sessions/session.h"
#include "tests/graph/helpers.h"
#include "tests/support/checks.h"
#include "tests/support/sample.h"

namespace flatgrad::testing {
namespace {

using reference::ReferenceBackend;
using runtime::Backend;

struct Use {
  const char* op;
  const char* sample;
};

// Larger than the records' own samples, so that kernels tile, pack and split their work.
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
    {"resize", R"([1,5,20,30] scales=[1,1,2.5,0.7] mode="linear")"},
    {"grid_sample", "[2,70,9,8] [2,6,7,2]~-1.2..1.2"},
};

// Calls check(graph, fed) for a use of an op, and again for its gradients.
void ForValuesAndGradients(const Use& use, DType dtype, Feed feed,
                           absl::FunctionRef<void(const Graph&, const NamedTensors&)> check) {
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

// The samples of every op that a graph may name, in `dtype` or else in one that the op takes.
void ForEachRecordedUse(DType dtype,
                        absl::FunctionRef<void(const Graph&, const NamedTensors&)> check) {
  for (const ops::Op& op : ops::BuiltinOps().ops()) {
    if (op.internal) continue;
    const auto taken = (op.dtypes & ops::Only(dtype)) != 0
                           ? dtype
                           : static_cast<DType>(std::countr_zero(op.dtypes));
    for (const char* sample : op.samples)
      ForValuesAndGradients({op.name.c_str(), sample}, taken, Feed::kPlain, check);
  }
}

// Passes all work on to the reference back end, but like a device it does none before Wait.
class Deferring final : public Backend {
 public:
  explicit Deferring(bool supports) : supports_(supports) {}

  bool Supports(const ops::Primitive& /*primitive*/, DType /*dtype*/) const override {
    return supports_;
  }
  ops::Ids Rewrite(std::shared_ptr<const ops::Primitive> primitive, ops::Ids inputs,
                   runtime::ProgramBuilder& builder) const override {
    kinds.insert(primitive->kind());
    return ReferenceBackend().Rewrite(std::move(primitive), std::move(inputs), builder);
  }
  std::unique_ptr<runtime::Executable> Compile(const ops::Program& program,
                                               absl::Span<const ops::Id> outputs,
                                               const runtime::KnownValues& known,
                                               runtime::Aim aim) const override {
    return std::make_unique<Wrapped>(ReferenceBackend().Compile(program, outputs, known, aim));
  }

  mutable std::set<std::type_index> kinds;

 private:
  struct Queue final : runtime::Execution {
    void Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
             const ops::RunControl& control) override {
      work = [this, buffers, &workspace, control] { inner->Run(buffers, workspace, control); };
    }
    void Wait() override { work(); }

    std::unique_ptr<Execution> inner;
    std::function<void()> work;
  };
  struct Wrapped final : runtime::Executable {
    explicit Wrapped(std::unique_ptr<Executable> given) : inner(std::move(given)) {}
    std::unique_ptr<runtime::Execution> NewExecution() const override {
      auto queue = std::make_unique<Queue>();
      queue->inner = inner->NewExecution();
      return queue;
    }

    std::unique_ptr<Executable> inner;
  };

  bool supports_;
};

const Backend& BareBackend() {
  static const Deferring kBare(/*supports=*/false);
  return kBare;
}

using MakeBackend = const Backend& (*)();
constexpr std::pair<const char*, MakeBackend> kBackends[] = {
    {"cpu", []() -> const Backend& { return runtime::HostBackend(); }},
    {"with_no_kernels", BareBackend}};

class AnyBackend : public ::testing::TestWithParam<std::pair<const char*, MakeBackend>> {
 protected:
  static const Backend& backend() { return GetParam().second(); }

  static void ExpectAsReference(const Graph& graph, const NamedTensors& fed) {
    const std::vector<Tensor> got = RunPlan(graph, fed, backend());
    const std::vector<Tensor> want = RunPlan(graph, fed, ReferenceBackend());
    for (size_t i = 0; i < want.size(); ++i) {
      EXPECT_TRUE(Close(got[i], want[i], 5 * ToleranceOf(want[i].dtype()))) << "output " << i;
    }
  }
};

TEST_P(AnyBackend, AgreesWithTheReferenceLoopsOnEveryRecordsSamples) {
  ForEachRecordedUse(kFloat32, ExpectAsReference);
}

TEST_P(AnyBackend, AgreesWithThemOnLargerOperandsPlainStridedAndConstant) {
  for (const Use& use : kLargeUses) {
    for (const Feed feed : {Feed::kPlain, Feed::kStrided, Feed::kMostlyConstant}) {
      ForValuesAndGradients(use, kFloat32, feed, ExpectAsReference);
    }
  }
}

TEST_P(AnyBackend, NamesTheNodeThatRefusesARun) {
  const ops::Op& op = *ops::BuiltinOps().Find("gather");
  const Case test = MakeCase(op, op.name, *ParseSample("[3] int64[2]{0,3}", kFloat32));
  EXPECT_THAT(std::string(Guarded([&] { RunPlan(test.graph, test.fed, backend()); }).message()),
              ::testing::ContainsRegex("node .*gather.*index 3 is out of range"));
}

// x is doubled, and then joined to itself, until it is long enough: so the plan's guard must
// change.
TEST_P(AnyBackend, RunsALoopWhoseResultsChangeShape) {
  GraphBuilder body;
  body.Output(body.Apply("concat", {body.Input("x"), body.Apply("add", {"x", "x"})}));
  GraphBuilder builder;
  Graph function = Built(std::move(body));
  function.name = "body";
  builder.AddFunction(std::move(function));
  builder.AddNode("while", {builder.Input("n"), builder.Input("x")}, {"y"}, {{"body", "body"}});
  builder.Output("y");
  const auto graph = std::make_shared<Graph>(Built(std::move(builder)));
  const auto session = OrRefuse(runtime::Session::Create(graph, graph->outputs, {}, 0, backend()));
  const std::vector<double> all = {1, 2, 2, 4, 2, 4, 4, 8};
  std::vector<Tensor> y;
  for (const int trips : {2, 3, 1, 2}) {
    ASSERT_EQ(
        session->Run({Tensor::Scalar(kInt64, trips), Tensor::FromDoubles({kFloat32, {1}}, {1})}, y),
        absl::OkStatus());
    EXPECT_EQ(y[0].ToDoubles(), std::vector(all.begin(), all.begin() + (1 << trips)));
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, AnyBackend, ::testing::ValuesIn(kBackends),
                         [](const auto& test) { return test.param.first; });

// The evaluator knows no fused primitive, and so checks their loops.
TEST(ReferenceLoops, AgreeWithTheOpsDefinitionsAndAreAllReachedBySomeSample) {
  const Deferring noting(/*supports=*/true);
  const auto check = [&](const Graph& graph, const NamedTensors& fed) {
    const std::vector<Tensor> got = RunPlan(graph, fed, noting);
    const std::vector<Tensor> want = RunReference(graph, fed);
    for (size_t i = 0; i < want.size(); ++i) {
      EXPECT_TRUE(Close(got[i], want[i], 5 * ToleranceOf(want[i].dtype()))) << "output " << i;
    }
  };
  ForEachRecordedUse(kFloat64, check);
  size_t defined = 0;
  for (const auto& file : std::filesystem::directory_iterator("ops/primitives")) {
    const std::vector<std::string> parts =
        absl::StrSplit(ContentsOf(file.path()), "  const char* name() const {");
    if (file.path().stem() != "primitive") defined += parts.size() - 1;
  }
  EXPECT_EQ(noting.kinds.size(), defined);
  for (const Use& use : kLargeUses) ForValuesAndGradients(use, kFloat64, Feed::kPlain, check);
}

}  // namespace
}  // namespace flatgrad::testing
