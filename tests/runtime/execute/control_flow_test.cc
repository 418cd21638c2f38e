// Branches and loops: known answers, the reference evaluator, which unrolls them, and finite
// differences.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/runtime/execute/text_graphs.h"
#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace flatgrad::testing {
namespace {

using runtime::Session;
using ::testing::AllOf;
using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string ErrorOf(const Graph& graph, const NamedTensors& fed) {
  return std::string(Guarded([&] { RunPlan(graph, fed); }).message());
}

// The values, and the derivatives up to the third, which plans record on three tapes at once.
void ExpectRightToEveryOrder(Graph graph, NamedTensors fed) {
  const absl::Status status = Guarded([&] {
    for (int order = 0; order < 3; ++order) {
      SCOPED_TRACE(absl::StrCat("order ", order));
      ExpectPlanMatchesReference(graph, fed, 1e-9);
      ExpectGradientsMatchDifferences(graph, fed);
      graph = GradientGraph(graph, fed);
    }
  });
  EXPECT_TRUE(status.ok()) << status;
}

// x to the power of n + 1.
Graph Power() {
  return Function("", "x n", {{"y = while n x x", {{"body", "step"}, {"captured", 1}}}}, "y",
                  {Function("step", "y x", {"z = multiply y x"}, "z")});
}

// Halves x until it is below 1, and collects the sines of the halves.
Graph Halving() {
  return Function("", "x", {{"y rows = while _ x", {{"cond", "large"}, {"body", "halve"}}}},
                  "y rows",
                  {Function("large", "x", {"go = greater_equal x $1"}, "go"),
                   Function("halve", "x", {"y = divide x $2", "row = sin y"}, "y row")});
}

Graph LogOrSquare() {
  return Function(
      "", "x", {"c = greater x $0", {"y = if c x", {{"then", "a"}, {"else", "b"}}}}, "y",
      {Function("a", "x", {"c = greater x $0", "safe = assert c x", "y = log safe"}, "y"),
       Function("b", "x", {"y = multiply x x"}, "y")});
}

TEST(If, RunsAndDifferentiatesOnlyTheBranchTaken) {
  for (const auto& [x, y, slope] : {std::array{4.0, std::log(4.0), 0.25}, {-3, 9, -6}, {0, 0, 0}}) {
    NamedTensors fed = {{"x", Real(x)}};
    EXPECT_DOUBLE_EQ(RunPlan(LogOrSquare(), fed)[0].DoubleAt(0), y);
    EXPECT_DOUBLE_EQ(RunPlan(GradientGraph(LogOrSquare(), fed, true), fed)[0].DoubleAt(0), slope);
    if (x != 0) ExpectRightToEveryOrder(LogOrSquare(), {{"x", Real(x)}});
  }
}

TEST(If, TakesBranchesOfDifferentShapesOrOneThatDoesNotFit) {
  const Graph graph =
      Function("", "c x", {{"y = if c x", {{"then", "a"}, {"else", "b"}}}, "z = sin y"}, "z",
               {Function("a", "x", {{"y = squeeze x", {{"axes", 0}}}}, "y"),
                Function("b", "x", {"y = concat x x"}, "y")});
  const std::unique_ptr<Session> session = Open(graph);
  std::vector<Tensor> outputs;
  for (const int c : {1, 0, 0, 1}) {
    ASSERT_TRUE(session->Run({Count(c), Random({1, 3})}, outputs).ok());
    EXPECT_EQ(outputs[0].shape(), (c == 1 ? Shape{3} : Shape{2, 3}));
  }
  ExpectRightToEveryOrder(graph, {{"c", Count(0)}, {"x", Random({2, 3})}});
  EXPECT_THAT(ErrorOf(graph, {{"c", Count(1)}, {"x", Random({2, 3})}}),
              HasSubstr("node \"y\" (if): node \"y\" (squeeze)"));
}

TEST(If, GivesAConditionThatSeveralBranchesUse) {
  const Attrs branches = {{"then", "a"}, {"else", "b"}};
  ExpectRightToEveryOrder(Function("", "x",
                                   {"c = greater x $0",
                                    {"y d = if c x c", branches},
                                    {"z e = if d y d", branches},
                                    {"w f = if e z d", branches}},
                                   "w",
                                   {Function("a", "x c", {"y = cos x", "d = boolean_not c"}, "y d"),
                                    Function("b", "x c", {"y = multiply x x"}, "y c")}),
                          {{"x", Real(0.7)}});
}

TEST(While, HasTheDerivativesOfAPower) {
  for (const double n : {0, 1, 5}) {
    Graph graph = Power();
    double expected = std::pow(1.5, n + 1);
    for (int order = 0; order < 5; ++order) {
      EXPECT_NEAR(RunPlan(graph, {{"x", Real(1.5)}, {"n", Count(n)}})[0].DoubleAt(0), expected,
                  1e-9)
          << "order " << order << " of " << n << " iterations";
      expected *= (n + 1 - order) / 1.5;
      graph.outputs =
          runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {graph.Find("x")});
    }
  }
}

TEST(While, KeepsOnePlanForEveryTripCount) {
  NamedTensors fed = {{"x", Real(1)}, {"n", Count(0)}};
  Graph graph = Power();
  graph.outputs =
      runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {graph.Find("x")});
  const std::unique_ptr<Session> session = Open(graph);
  const auto plan = OrRefuse(session->PlanFor({Real(1), Count(0)}));
  std::vector<Tensor> outputs;
  for (const double n : {3, 0, 20000}) {
    ASSERT_TRUE(session->Run({Real(1), Count(n)}, outputs).ok());
    EXPECT_EQ(outputs[0].DoubleAt(0), n + 1);
    EXPECT_EQ(OrRefuse(session->PlanFor({Real(1), Count(n)})), plan);
  }
}

TEST(While, CollectsAsManyRowsAsTheDataAsksAndReturnsToEarlierPlans) {
  const std::unique_ptr<Session> session = Open(Halving());
  std::map<int64_t, std::shared_ptr<const runtime::Plan>> plans;
  std::vector<Tensor> outputs;
  for (const double x : {5.0, 0.5, 7.0, 40.0, 0.25, 6.0}) {
    ASSERT_TRUE(session->Run({Real(x)}, outputs).ok());
    const int64_t trips = x < 1 ? 0 : std::ilogb(x) + 1;
    EXPECT_EQ(outputs[0].DoubleAt(0), std::ldexp(x, -trips));
    ASSERT_EQ(outputs[1].type(), (TensorType{kFloat64, {trips}}));
    const auto plan = OrRefuse(session->PlanFor({Real(x)}));
    EXPECT_EQ(plans.emplace(trips, plan).first->second, plan);
    ExpectRightToEveryOrder(Halving(), {{"x", Real(x)}});
  }
}

TEST(While, NestsWithBranchesAndTripCountsFromTheCounter) {
  const Attrs outer = {{"body", "outer"}, {"captured", 1}, {"counter", true}};
  ExpectRightToEveryOrder(
      Function("", "x w n", {{"y = while n x w", outer}}, "y",
               {Function("outer", "i x w",
                         {{"y = while i x w", {{"body", "inner"}, {"captured", 1}}}}, "y"),
                Function("inner", "x w",
                         {"s = reduce_sum x",
                          "c = greater s $0",
                          {"y = if c x w", {{"then", "mix"}, {"else", "flip"}}}},
                         "y"),
                Function("mix", "x w", {"p = matmul x w", "y = tanh p"}, "y"),
                Function("flip", "x w", {"y = cos x"}, "y")}),
      {{"x", Random({2, 3})}, {"w", Random({3, 3}, 2)}, {"n", Count(4)}});
}

TEST(While, CarriesAValueThatGrowsAndSlicesByItsCounter) {
  const Graph graph =
      Function("", "y x n",
               {{"z = while n y x", {{"body", "grow"}, {"captured", 1}, {"counter", true}}}}, "z",
               {Function("grow", "i y x",
                         {{"start = expand_dims i", {{"axes", 0}}},
                          "end = add start #1",
                          "piece = slice x start end",
                          "longer = concat y piece",
                          "z = sin longer"},
                         "z")});
  ExpectRightToEveryOrder(graph, {{"y", Random({0})}, {"x", Random({4})}, {"n", Count(3)}});
}

TEST(While, PassesThroughAndSwapsCarriedValues) {
  ExpectRightToEveryOrder(
      Function("", "a b c n", {{"p q r rows = while n a b c", {{"body", "swap"}}}}, "p r rows",
               {Function("swap", "a b c", {"d = multiply a c"}, "b d c b")}),
      {{"a", Random({2}, 1)}, {"b", Random({2}, 2)}, {"c", Random({2}, 3)}, {"n", Count(3)}});
}

// The first is hoisted out of the loop, and the second, which the body reads too, cannot be.
TEST(While, AppendsToAndWritesInLists) {
  const Graph graph = Function("", "x n",
                               {"a as = create_list",
                                "b bs = list_of x",
                                "c cs = create_list n",
                                "t ts = unstack_list x",
                                {"a2 b2 bs2 as2 cs2 c2 = while n a b bs as cs c x t ts",
                                 {{"body", "step"}, {"captured", 3}, {"counter", true}}},
                                "ya = stack_list a2 as2",
                                "yb = concat_list b2 bs2",
                                "yc = stack_list c2 cs2"},
                               "ya yb yc",
                               {Function("step", "i a b bs as cs c x t ts",
                                         {"turned = transpose x",
                                          {"row = gather turned i", {{"axis", -1}}},
                                          "same = read_list t ts i",
                                          "square = multiply row same",
                                          "a2 as2 = insert_list a as square",
                                          "last = read_list b bs #-1",
                                          "next = multiply last row",
                                          "b2 bs2 = insert_list b bs next",
                                          "back = subtract #2 i",
                                          "c2 cs2 = write_list c cs back row"},
                                         "a2 b2 bs2 as2 cs2 c2")});
  const Tensor x = Tensor::FromDoubles({kFloat64, {3}}, {1, 2, 3});
  const std::vector<Tensor> results = RunPlan(graph, {{"x", x}, {"n", Count(3)}});
  EXPECT_THAT(results[0].ToDoubles(), ElementsAre(1, 4, 9));
  EXPECT_THAT(results[1].ToDoubles(), ElementsAre(1, 2, 3, 1, 2, 3, 2, 4, 6, 6, 12, 18));
  EXPECT_THAT(results[2].ToDoubles(), ElementsAre(3, 2, 1));
  ExpectRightToEveryOrder(graph, {{"x", Random({3, 2})}, {"n", Count(3)}});
  EXPECT_THAT(ErrorOf(graph, {{"x", x}, {"n", Count(4)}}), HasSubstr("iteration 3: index 3"));
}

TEST(While, DoesNotAskItsConditionAtTheLimit) {
  const Attrs attrs = {{"cond", "positive"}, {"body", "f"}, {"captured", 1}, {"counter", true}};
  const Graph graph =
      Function("", "x", {"n = size x", {"y = while n $1 x", attrs}}, "y",
               {Function("positive", "i y x", {"next = gather x i", "go = greater next $0"}, "go"),
                Function("f", "i y x", {"next = gather x i", "z = multiply y next"}, "z")});
  const std::pair<std::vector<double>, double> cases[] = {{{}, 1}, {{2, 3}, 6}, {{2, -1, 3}, 2}};
  for (const auto& [x, product] : cases) {
    const NamedTensors fed = {{"x", Tensor::FromDoubles({kFloat64, {std::ssize(x)}}, x)}};
    EXPECT_EQ(RunPlan(graph, fed)[0].DoubleAt(0), product);
    ExpectRightToEveryOrder(graph, fed);
  }
}

TEST(While, UsesTheBodysOwnPartner) {
  Graph graph = Power();
  graph.functions.push_back(
      Function("step_bp", "y x g", {"d = add g g", "z = zeros_like x"}, "d z"));
  NamedTensors fed = {{"x", Real(1.5)}, {"n", Count(3)}};
  EXPECT_EQ(RunPlan(GradientGraph(graph, fed, true), fed)[0].DoubleAt(0), 8);
}

TEST(While, SumsTheGradientOfAHalfInFloat32) {
  const Graph graph = Function(
      "", "x n", {"z = zeros_like x", {"y = while n z x", {{"body", "f"}, {"captured", 1}}}}, "y",
      {Function("f", "y x", {"z = add y x"}, "z")});
  NamedTensors fed = {{"x", Tensor::Scalar(kBFloat16, 1)}, {"n", Count(1)}};
  const Graph gradient = GradientGraph(graph, fed, true);
  fed["n"] = Count(1024);  // A sum in bfloat16 would stop at 256.
  EXPECT_TRUE(RunPlan(gradient, fed)[0].Identical(Tensor::Scalar(kBFloat16, 1024)));
}

TEST(While, CountsTheIterationsOfInnerLoopsTowardsItsLimit) {
  const std::unique_ptr<Session> session =
      Open(Function("", "x n", {{"y = while n x n", {{"body", "outer"}, {"captured", 1}}}}, "y",
                    {Function("outer", "x n", {{"y = while n x", {{"body", "inner"}}}}, "y"),
                     Function("inner", "x", {"y = cos x"}, "y")}));
  std::vector<Tensor> outputs;
  EXPECT_TRUE(session->Run({Real(1), Count(5)}, outputs, {.max_iterations = 30}).ok());
  EXPECT_THAT(session->Run({Real(1), Count(5)}, outputs, {.max_iterations = 20}).ToString(),
              HasSubstr("limit of 20 iterations"));
}

TEST(While, StopsAtTheLimitOrWhenCancelled) {
  const Tensor endless = Real(INFINITY);
  const std::unique_ptr<Session> session = Open(Halving());
  std::vector<Tensor> outputs;
  EXPECT_THAT(std::string(session->Run({endless}, outputs, {.max_iterations = 9}).message()),
              AllOf(HasSubstr("node \"y\" (while)"), HasSubstr("limit of 9 iterations")));
  EXPECT_TRUE(session->Run({Real(256)}, outputs, {.max_iterations = 9}).ok());
  EXPECT_FALSE(runtime::EvaluateReference(Halving(), {{"x", endless}}, Halving().outputs,
                                          {.control = {.max_iterations = 9}})
                   .ok());

  // A loop on constants alone runs while the plan is made.
  Graph folded = Power();
  folded.leaves[0] = {LeafKind::kConstant, folded.leaves[0].value, kFloat64, Shape(), Real(1)};
  folded.leaves[1] = {LeafKind::kConstant, folded.leaves[1].value, kInt64, Shape(), Count(1e18)};
  std::atomic<bool> cancelled = false;
  const std::jthread canceller([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    cancelled = true;
  });
  EXPECT_TRUE(absl::IsCancelled(Open(folded)->Run({}, outputs, {.cancelled = &cancelled})));
}

TEST(While, ServesManyThreadsAtOnce) {
  const std::unique_ptr<Session> session = Open(Halving());
  std::atomic<int> right = 0;
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      threads.emplace_back([&, thread] {
        std::vector<Tensor> outputs;
        for (int run = 0; run < 100; ++run) {
          const int trips = (run + thread) % 7;
          right += session->Run({Real(std::ldexp(0.75, trips))}, outputs).ok() &&
                   outputs[0].DoubleAt(0) == 0.75 && outputs[1].size() == trips;
        }
      });
    }
  }
  EXPECT_EQ(right, 400);
}

Graph Recurrence() {
  return Function(
      "", "h xs w", {{"last hs = scan h xs w", {{"body", "cell"}, {"captured", 1}}}}, "last hs",
      {Function("cell", "h x w", {"p = matmul h w", "s = add p x", "y = tanh s"}, "y y")});
}

TEST(Scan, RunsARecurrenceOfAnyLength) {
  for (const int64_t length : {0, 1, 4}) {
    const NamedTensors fed = {
        {"h", Random({2, 3}, 1)}, {"xs", Random({length, 2, 3}, 2)}, {"w", Random({3, 3}, 3)}};
    EXPECT_EQ(RunPlan(Recurrence(), fed)[1].shape(), (Shape{length, 2, 3}));
    ExpectRightToEveryOrder(Recurrence(), fed);
  }
}

TEST(Scan, NamesTheNodeAndTheIterationThatFail) {
  const Graph graph =
      Function("", "xs", {{"ys = scan xs", {{"body", "f"}}}}, "ys",
               {Function("f", "x", {"c = less x $3", {"small = assert c x", {{"message", "big"}}}},
                         "small")});
  EXPECT_EQ(
      ErrorOf(graph, {{"xs", Tensor::FromDoubles({kFloat64, {3}}, {1, 2, 3})}}),
      "node \"ys\" (scan): iteration 2: node \"small\" (assert): the assertion failed: \"big\"");
}

TEST(ControlFlow, RefusesNodesThatDoNotFitTheirFunctions) {
  const std::pair<Line, const char*> cases[] = {
      {{"y = while _ x", {{"body", "one"}}}, "needs a limit"},
      {{"y = while #1 x", {{"body", "none"}}}, "no function named \"none\""},
      {{"y = while #1 x x", {{"body", "one"}}}, "has 1 inputs, but is given 2"},
      {{"y = while #1 x x", {{"body", "two"}}}, "2 values are carried"},
      {{"y = while #1 x", {{"body", "one"}, {"captured", 2}}}, "2 captured"},
      {{"y = while #1 _", {{"body", "one"}}}, "may not be left out"},
      {{"y = while _ x", {{"body", "one"}, {"cond", "one"}}}, "the condition"},
      {{"y = scan #1", {{"body", "one"}}}, "no axis 0"},
      {{"y = if x x", {{"then", "one"}, {"else", "one"}}}, "the condition"},
      {{"y = if #1 x", {{"then", "one"}, {"else", "pair"}}}, "has 2"},
      {{"y z = while #2 x", {{"body", "pair"}}}, "carry a list"},
  };
  for (const auto& [line, message] : cases) {
    const Graph graph = Function("", "x", {line}, "y",
                                 {Function("one", "x", {}, "x"), Function("two", "x y", {}, "x"),
                                  Function("pair", "x", {"y = concat x x"}, "y y")});
    EXPECT_THAT(ErrorOf(graph, {{"x", Random({2})}}), HasSubstr(message));
  }
  const Graph recursive = Function(
      "", "x", {"y = f x"}, "y", {Function("f", "x", {{"y = while #1 x", {{"body", "f"}}}}, "y")});
  EXPECT_THAT(ErrorOf(recursive, {{"x", Real(1)}}), HasSubstr("calls itself"));
}

TEST(Products, OfJacobianAndHessianGoThroughALoop) {
  Graph graph = Power();
  const ValueId y = graph.outputs[0];
  const runtime::Tangent tangent = {
      graph.Find("x"),
      graph.AppendLeaf(LeafKind::kConstant, "v", Tensor::FromDoubles({kFloat64, {2}}, {1, 10}))};
  graph.outputs = {runtime::AppendJvp(graph, {y}, {tangent})[0],
                   runtime::AppendHvp(graph, runtime::SeedsFor({y}), {tangent})[0]};
  const std::vector<Tensor> results =
      RunPlan(graph, {{"x", Tensor::FromDoubles({kFloat64, {2}}, {2, 3})}, {"n", Count(2)}});
  EXPECT_THAT(results[0].ToDoubles(), ElementsAre(DoubleNear(12, 1e-12), DoubleNear(270, 1e-12)));
  EXPECT_THAT(results[1].ToDoubles(), ElementsAre(DoubleNear(12, 1e-12), DoubleNear(180, 1e-12)));
}

TEST(Products, AreZeroWhereNothingMoves) {
  Graph graph = Function("", "x z", {"y = neg x"}, "y");
  const ValueId y = graph.outputs[0];
  const std::vector<runtime::Tangent> tangents = {{graph.Find("x"), graph.Find("x")},
                                                  {graph.Find("z"), graph.Find("z")}};
  graph.outputs = runtime::AppendHvp(graph, runtime::SeedsFor({y}), tangents);
  graph.outputs.push_back(runtime::AppendJvp(graph, {y}, {tangents[1]})[0]);
  for (const Tensor& result : RunPlan(graph, {{"x", Random({2})}, {"z", Random({2}, 2)}})) {
    EXPECT_THAT(result.ToDoubles(), ElementsAre(0, 0));
  }
}

}  // namespace
}  // namespace flatgrad::testing
