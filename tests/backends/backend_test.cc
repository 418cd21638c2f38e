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
#include "tests/support/gpu.h"
#include "tests/support/uses.h"

namespace flatgrad::testing {
namespace {

using reference::ReferenceBackend;
using runtime::Backend;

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
    {"cuda", []() -> const Backend& { return runtime::CudaBackend(0); }},
    {"with_no_kernels", BareBackend}};

class AnyBackend : public ::testing::TestWithParam<std::pair<const char*, MakeBackend>> {
 protected:
  static const Backend& backend() { return GetParam().second(); }
  void SetUp() override {
    SkipIfMissing([] { backend(); });
  }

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
  for (const Use& use : LargeUses()) {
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
  for (const Use& use : LargeUses()) ForValuesAndGradients(use, kFloat64, Feed::kPlain, check);
}

}  // namespace
}  // namespace flatgrad::testing
