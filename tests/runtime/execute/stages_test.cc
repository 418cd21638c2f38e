// Shapes that depend on data: the results are the reference's, and nothing runs twice.
#include <gmock/gmock.h>

#include <thread>

#include "tests/runtime/execute/counted_op.h"
#include "tests/runtime/execute/text_graphs.h"

namespace flatgrad::testing {
namespace {

// Each "counted" node must run once in each call, whichever of these its plan has met before.
void ExpectEachRunsOnce(const Graph& plain, int counted_nodes, DType dtype = kFloat64) {
  std::atomic<int> runs = 0;
  const Graph graph = WithCountedOp(plain, runs);
  const auto session = Open(graph);
  std::vector<Tensor> inputs = {Tensor::Zeros({dtype, {40}})};
  for (const int key : {1, 2, 1, 3, 2}) inputs.push_back(RandomTensor({dtype, {40}}, key));
  inputs.push_back(inputs[0]);
  for (const Tensor& x : inputs) {
    const std::vector<Tensor> want = RunReference(graph, {{"x", x}});
    runs = 0;
    std::vector<Tensor> got;
    OrRefuse(session->Run({x}, got));
    if (!x.Identical(inputs[0])) {
      EXPECT_EQ(runs, counted_nodes);
    }
    for (size_t i = 0; i < want.size(); ++i)
      EXPECT_TRUE(Close(got[i], want[i], ToleranceOf(dtype)));
  }
}

Graph TwoMasks(const char* name) {
  return Function(name, "x",
                  {"features = counted x", "scores = sin features", "m = greater scores $0",
                   "a = compress features m", "b = counted a", "n = greater b $1",
                   "c = compress b n", "total = reduce_sum features", "y = add c total"},
                  "y scores");
}

TEST(Stages, RunWhatLeadsToAShapeOnce) { ExpectEachRunsOnce(TwoMasks(""), 2); }

TEST(Stages, DoSoInsideFunctionsAndBranches) {
  ExpectEachRunsOnce(Function("", "x", {"y s = masks x"}, "y s", {TwoMasks("masks")}), 2);
  ExpectEachRunsOnce(Function("", "x",
                              {"h = counted x",
                               "t = reduce_max h",
                               "c = greater t $0",
                               {"y s = if c h", {{"then", "masks"}, {"else", "masks"}}}},
                              "y s", {TwoMasks("masks")}),
                     3);
}

TEST(Stages, KeepWhatLaterLinesLookThroughTo) {
  ExpectEachRunsOnce(Function("", "x",
                              {"h = counted x",
                               "s = sin h",
                               "c = cos h",
                               {"both = concat s c", {{"axis", 0}}},
                               "m = greater both $0.5",
                               "y = compress both m",
                               {"first second = split both", {{"axis", 0}}}},
                              "y second"),
                     1);
}

TEST(Stages, RunALoopThatCollectsAnyNumberOfRowsOnce) {
  const Graph graph =
      Function("", "x",
               {"h = counted x",
                "e = exp h",
                "top = reduce_sum e",
                {"y rows = while _ top", {{"cond", "large"}, {"body", "lessen"}}},
                "sines = sin rows"},
               "y sines h",
               {Function("large", "x", {"go = greater x $1"}, "go"),
                Function("lessen", "x", {"y = subtract x $3", "row = neg y"}, "y row")});
  ExpectEachRunsOnce(graph, 1);
  std::atomic<int> runs = 0;
  EXPECT_THAT(Open(WithCountedOp(graph, runs))->Measure({Random({40})}, 0).steps,
              ::testing::Contains(::testing::Field(&runtime::StepProfile::work, "loop")));
}

TEST(Stages, GiveGradientsThroughMasks) {
  std::atomic<int> runs = 0;
  ExpectGradientsMatchDifferences(WithCountedOp(TwoMasks(""), runs),
                                  {{"x", RandomTensor({kFloat64, {40}}, 5)}});
}

TEST(Stages, OfALongChainShareAFewSlots) {
  GraphBuilder builder;
  std::string x = builder.Input("x");
  builder.Constant("one", Real(1));
  for (int link = 0; link < 50; ++link) {
    const std::string kept = builder.Apply("compress", {x, builder.Apply("greater", {x, "one"})});
    x = builder.Apply("subtract", {builder.Apply("counted", {kept}), "one"});
  }
  builder.Output(x);
  std::atomic<int> runs = 0;
  const auto session = Open(WithCountedOp(Built(std::move(builder)), runs));
  const Tensor input = RandomTensor({kFloat64, {1000}}, 1, 0, 100);
  std::vector<Tensor> outputs;
  OrRefuse(session->Run({input}, outputs));
  EXPECT_EQ(runs, 50);
  EXPECT_EQ(outputs[0].size(),
            std::ranges::count_if(input.ToDoubles(), [](double v) { return v > 50; }));
  EXPECT_LT(OrRefuse(session->PlanFor({input}))->working_bytes, 16 * input.bytes());
}

TEST(Stages, ServeManyThreadsWithDataOfTheirOwn) {
  std::atomic<int> runs = 0;
  const Graph graph = WithCountedOp(TwoMasks(""), runs);
  const auto session = Open(graph);
  std::atomic<int> right = 0;
  const auto serve = [&](int thread) {
    for (int call = 0; call < 20; ++call) {
      const Tensor x = RandomTensor({kFloat64, {40}}, (thread + call) % 7);
      std::vector<Tensor> got;
      right +=
          session->Run({x}, got).ok() && Close(got[0], RunReference(graph, {{"x", x}})[0], 1e-12)
              ? 1
              : 0;
    }
  };
  std::thread others[] = {std::thread(serve, 1), std::thread(serve, 2)};
  serve(0);
  for (std::thread& other : others) other.join();
  EXPECT_EQ(right, 60);
}

}  // namespace
}  // namespace flatgrad::testing
