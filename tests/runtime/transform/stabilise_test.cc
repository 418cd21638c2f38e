// Each graph is written as an exporter would, at a point where its pieces lose all their digits.
// The answers are from algebra.
#include "runtime/transform/recognise/stabilise.h"

#include <cmath>
#include <numbers>

#include "runtime/transform/autodiff/differentiate.h"
#include "tests/runtime/debug/checked.h"
#include "tests/runtime/edges.h"

namespace flatgrad::testing {
namespace {

Graph Stable(absl::string_view text) {
  Graph graph = Written(text);
  runtime::Stabilise(graph, {graph.Find("x")});
  return graph;
}

struct Point {
  const char* graph;
  std::vector<double> x;
  std::vector<double> y;
  std::vector<double> slopes;
};

TEST(Stabilise, GivesTheValueAndTheGradientOfTheWholeFunction) {
  const double tail = std::exp(-30.0);
  const double peak = 2 * std::numbers::inv_sqrtpi;
  const Point points[] = {
      {"x: s = sigmoid x; y = log s: y", {-200, 30}, {-200, -tail}, {1, tail}},
      {"x: s = sigmoid x; r = subtract 1 s; y = log r: y", {30, -30}, {-30, -tail}, {-1, -tail}},
      {"x: s = sigmoid x; n = neg s; r = add n 1; y = log r: y", {30}, {-30}, {-1}},
      {"x: e = exp x; s = add e 1; y = log s: y", {200, -30}, {200, tail}, {1, tail}},
      {"x: e = exp x; y = log1p e: y", {200}, {200}, {1}},
      {"x: e = exp x; f = exp 200; s = add e f; y = log s: y", {200}, {200.693147}, {0.5}},
      {"x: e = exp x; s = reduce_sum e; y = log s: y", {200, 200}, {200.693147}, {0.5, 0.5}},
      {"x: p = softmax x; y = log p: y", {0, -200}, {0, -200}, {-1, 1}},
      {"x: s = add 1 x; y = log s: y", {1e-12}, {1e-12}, {1}},
      {"x: s = subtract 1 x; y = log s: y", {1e-12}, {-1e-12}, {-1}},
      {"x: e = exp x; y = subtract e 1: y", {1e-12}, {1e-12}, {1}},
      {"x: e = exp x; y = subtract 1 e: y", {1e-12}, {-1e-12}, {-1}},
      {"x: q = divide -2 x; y = atan q: y", {0}, {-std::numbers::pi / 2}, {0.5}},
      {"x: e = erf x; y = subtract 1 e: y", {6}, {std::erfc(6.0)}, {-peak * std::exp(-36.0)}},
      {"x: q = raise x 2; s = reduce_sum q; y = raise s 0.5: y", {3e25, 4e25}, {5e25}, {0.6, 0.8}},
      {"x: q = multiply x x; s = reduce_sum q; p = multiply s s; y = sqrt p: y",
       {3e12, 4e12},
       {25e24},
       {6e12, 8e12}},
      {"x: a = abs x; c = raise a 3; s = reduce_sum c; y = raise s 0.3333: y", {0, 0}, {0}, {0, 0}},
      {"x: a = abs x; c = raise a 4; s = reduce_sum c; y = raise s 0.25: y",
       {-2e20, 0},
       {2e20},
       {-1, 0}},
      {"x: m = reduce_mean x; d = subtract x m; q = multiply d d; v = reduce_mean q; y = sqrt v: y",
       {1e-25, 3e-25},
       {1e-25},
       {-0.5, 0.5}},
      {"x: e = exp x; s = cumsum e; y = log s: y",
       {-200, 200, 200},
       {-200, 200, 200.693147},
       {1, 1.5, 0.5}},
      {"x: e = raise 2 x; f = raise 2 200; s = add e f; y = log s: y",
       {200},
       {201 * std::numbers::ln2},
       {std::numbers::ln2 / 2}},
      {"x: m = reduce_mean x; d = subtract x m; q = multiply d d; v = reduce_mean q;"
       "u = multiply v 2; y = sqrt u: y",
       {7, 7},
       {0},
       {0, 0}},
  };
  for (const Point& point : points) {
    SCOPED_TRACE(point.graph);
    const Graph graph = Stable(point.graph);
    ExpectEach(Derivative(graph, Floats(point.x), 0), point.y);
    ExpectEach(Derivative(graph, Floats(point.x), 1), point.slopes);
  }
}

TEST(Stabilise, GivesASquaredNormItsCurvatureAtZero) {
  for (const char* text : {"x: n = reduce_norm2 x; y = multiply n n: y",
                           "x: q = square x; s = reduce_sum q; n = sqrt s; y = raise n 2: y"}) {
    ExpectEach(Derivative(Stable(text), Floats({0, 0}), 2), {2, 2});
  }
}

TEST(Stabilise, LeavesAnyOtherRootItsInfiniteSlope) {
  EXPECT_EQ(Derivative(Stable("x: s = reduce_sum x; y = sqrt s: y"), Floats({0}), 1).DoubleAt(0),
            HUGE_VAL);
}

TEST(Stabilise, KeepsThePathFromAPieceWhoseGradientIsWanted) {
  Graph graph = Written("x: s = sigmoid x; y = log s: y");
  const ValueId s = graph.Find("s");
  EXPECT_FALSE(runtime::Stabilise(graph, {s}));
  graph.outputs = runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {s});
  ExpectEach(RunPlan(graph, {{"x", Floats({0})}})[0], {2});
}

TEST(Stabilise, KeepsThePathFromAVarianceWhoseGradientIsWanted) {
  Graph graph = Written("x: q = square x; v = reduce_mean q; y = sqrt v: y");
  const ValueId v = graph.Find("v");
  runtime::Stabilise(graph, {v});
  graph.outputs = runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {v});
  ExpectEach(RunPlan(graph, {{"x", Floats({1, 7})}})[0], {0.1});
}

TEST(Stabilise, GivesADeviationItsCurvature) {
  // At (1, 7), the gradient's sum is (a + b) / 2y for y = 5.
  const Graph graph = Stable("x: q = square x; v = reduce_mean q; y = sqrt v: y");
  ExpectEach(Derivative(graph, Floats({1, 7}), 2), {0.084, -0.012});
}

TEST(Stabilise, BroadcastsAndPromotesAsThePiecesDo) {
  GraphBuilder builder;
  const std::string one = builder.Constant("one", Tensor::FromDoubles({kFloat64, {1, 1}}, {1}));
  builder.Output(builder.Apply("subtract", {builder.Apply("exp", {builder.Input("x")}), one}));
  Graph graph = Built(std::move(builder));
  EXPECT_TRUE(runtime::Stabilise(graph));
  EXPECT_EQ(RunPlan(graph, {{"x", Floats({1, 2})}})[0].type(), (TensorType{kFloat64, {1, 2}}));
}

TEST(Stabilise, ReachesIntoFunctions) {
  Graph graph = Written("x: y = f x: y");
  graph.functions.push_back(Written("a: s = sigmoid a; b = log s: b", "f"));
  EXPECT_TRUE(runtime::Stabilise(graph));
  ExpectEach(Derivative(graph, Floats({-200}), 0), {-200});
}

TEST(Stabilise, DoesNotCallAFunctionThatHasAnOpsName) {
  Graph graph = Written("x: y = softplus x: y");
  graph.functions.push_back(Written("a: e = exp a; b = log1p e: b", "softplus"));
  EXPECT_FALSE(runtime::Stabilise(graph));
}

TEST(Stabilise, IsNoMismatchToTheDebugger) {
  const Graph graph = Written("x: s = sigmoid x; r = subtract 1 s; y = log r: y");
  for (const Finding& fault :
       OrRefuse(Check(graph, graph.outputs, {{"x", Floats({15.5})}})).faults) {
    ADD_FAILURE() << fault.message;
  }
}

}  // namespace
}  // namespace flatgrad::testing
