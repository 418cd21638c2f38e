#include "absl/strings/str_replace.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "tests/graph/helpers.h"
#include "tests/io/models/samediff/flat_model.h"
#include "tests/support/checks.h"

namespace flatgrad::importers::samediff {
namespace {

// With the inputs x and n, and a few constants.
FlatModel ModelOf(absl::string_view nodes) {
  FlatModel model;
  model.AddInput("x");
  model.AddInput("n");
  for (const int number : {0, 1, 2}) {
    model.AddLeaf(absl::StrCat(number), VarType::Constant, Tensor::Scalar(kFloat64, number));
  }
  model.AddNodes(nodes);
  return model;
}

NamedTensors Feed(double x, double n) {
  return {{"x", Tensor::Scalar(kFloat64, x)}, {"n", Tensor::Scalar(kFloat64, n)}};
}

double ValueOf(const Graph& graph, const std::string& name, double x, double n) {
  return RunOutputs(graph, {name}, Feed(x, n))[0].DoubleAt(0);
}

absl::Status StatusOf(const Graph& graph, const std::string& name, double x, double n) {
  return Guarded([&] { ValueOf(graph, name, x, n); });
}

double SlopeOfY(Graph graph, double x, double n) {
  graph.outputs = {graph.Find("y")};
  NamedTensors fed = Feed(x, n);
  const Graph gradient = testing::GradientGraph(graph, fed, /*ones=*/true);
  return testing::RunPlan(gradient, fed)[0].DoubleAt(0);
}

int64_t CountOf(const Graph& graph, absl::string_view op) {
  return std::ranges::count(graph.nodes, op, &Node::op);
}

// NAME is a loop variable of FRAME. NAME.in is its value in the body, which must define NAME.new.
std::string LoopVariable(absl::string_view name, absl::string_view first, int frame,
                         absl::string_view go) {
  return absl::StrReplaceAll(
      R"(
      NAME.enter = enter FIRST i=FRAME
      NAME = merge NAME.enter NAME.next
      NAME.out NAME.in = switch NAME GO
      NAME.exit = exit NAME.out
      NAME.next = next_iteration NAME.new
  )",
      {{"NAME", name}, {"FIRST", first}, {"FRAME", absl::StrCat(frame)}, {"GO", go}});
}

// NAME counts from 0 while it is below the limit, and NAME.go is the loop's predicate.
std::string Counter(const std::string& name, absl::string_view limit, int frame) {
  return LoopVariable(name, "0", frame, name + ".go") +
         absl::StrReplaceAll(R"(
      NAME.limit = enter LIMIT i=FRAME
      NAME.below:bool = less NAME NAME.limit
      NAME.go:bool = loop_cond NAME.below
      NAME.new = add NAME.in 1
  )",
                             {{"NAME", name}, {"LIMIT", limit}, {"FRAME", absl::StrCat(frame)}});
}

constexpr char kBranch[] = R"(
    p:bool = less x n
    q:bool = identity p
    xf xt = switch x p
    nf nt = switch n q
    square = multiply xt xt
    sum = add xf nf
    y = merge sum square
    z = merge nt xf
)";

TEST(SameDiffFrames, MakeOneIfOfMergesThatShareAPredicate) {
  const Graph graph = ModelOf(kBranch).Read();
  EXPECT_EQ(CountOf(graph, "if"), 1);
  EXPECT_EQ(ValueOf(graph, "y", 3, 5), 9);
  EXPECT_EQ(ValueOf(graph, "z", 3, 5), 5);
  EXPECT_EQ(ValueOf(graph, "y", 7, 5), 12);
  EXPECT_EQ(ValueOf(graph, "z", 7, 5), 7);
  EXPECT_EQ(SlopeOfY(graph, 3, 5), 6);
  EXPECT_EQ(SlopeOfY(graph, 7, 5), 1);
}

TEST(SameDiffFrames, GiveABranchsValueOnlyWhileItIsLive) {
  const Graph graph = ModelOf(kBranch).Read();
  EXPECT_EQ(ValueOf(graph, "square", 3, 5), 9);
  ExpectRefusal(StatusOf(graph, "square", 7, 5), {"node \"xf\"", "branch that is not taken"});
  const auto by_square = [&] {
    runtime::KeepFloats(graph, {graph.Find("square")}, {"square"}, nullptr,
                        runtime::SessionEvaluator());
  };
  ExpectRefusal(Guarded(by_square), {"\"square\"", "inside a branch"});
}

TEST(SameDiffFrames, KeepApartBranchingsThatFollowEachOtherOnOnePredicate) {
  const Graph graph =
      ModelOf(
          absl::StrCat(kBranch, "yf yt = switch y p\n more = add yt square\n w = merge yf more"))
          .Read();
  EXPECT_EQ(ValueOf(graph, "w", 3, 5), 18);
  EXPECT_EQ(ValueOf(graph, "w", 7, 5), 12);
}

TEST(SameDiffFrames, NestBranchesEvenOnTheSamePredicate) {
  const Graph graph = ModelOf(R"(
      p:bool = less x n
      xf xt = switch x p
      pf:bool pt:bool = switch p p
      never always = switch xt pt
      negative:bool = less always 0
      keep flip = switch always negative
      flipped = subtract 0 flip
      size = merge keep flipped
      inner = merge never size
      y = merge inner xf)")
                          .Read();
  EXPECT_EQ(ValueOf(graph, "y", -3, 5), 3);
  EXPECT_EQ(ValueOf(graph, "y", 3, 5), 3);
  EXPECT_EQ(ValueOf(graph, "y", -3, -5), -3);
  EXPECT_EQ(SlopeOfY(graph, -3, 5), -1);
}

TEST(SameDiffFrames, ChooseBetweenConstantsOnlyByTheirControlInputs) {
  FlatModel model = ModelOf(R"(
      p:bool = less x n
      pf:bool pt:bool = switch p p
      no:bool = identity pf
      yes:bool = identity pt
      y = merge 1 2)");
  ExpectRefusal(StatusOf(model.Read(), "y", 3, 5), {"node \"y\"", "two live inputs"});
  model.variables[3].waits = {"yes"};
  EXPECT_EQ(ValueOf(model.Read(), "y", 7, 5), 2);
  ExpectRefusal(StatusOf(model.Read(), "y", 3, 5), {"node \"y\"", "both inputs"});
  model.variables[4].waits = {"no"};
  EXPECT_EQ(ValueOf(model.Read(), "y", 3, 5), 1);
  EXPECT_EQ(ValueOf(model.Read(), "y", 7, 5), 2);
}

TEST(SameDiffFrames, CheckAnAssertionForWhatWaitsForIt) {
  const Graph graph = ModelOf(R"(
      p:bool = less x n
      pf:bool pt:bool = switch p p
      guard:bool = Assert pf
      failed:bool = identity pf ^guard
      done:bool = merge failed pt
      y = multiply x x ^done
      unchecked = add x n)")
                          .Read();
  EXPECT_EQ(ValueOf(graph, "y", 3, 5), 9);
  EXPECT_EQ(SlopeOfY(graph, 3, 5), 6);
  EXPECT_EQ(ValueOf(graph, "unchecked", 7, 5), 12);
  ExpectRefusal(StatusOf(graph, "y", 7, 5), {"node \"guard\""});
}

TEST(SameDiffFrames, MakeAnOutputOfAnAssertionThatNothingWaitsFor) {
  const Graph graph = ModelOf(R"(
      p:bool = less x n
      pf:bool pt:bool = switch p p
      unread:bool = identity pt
      guard:bool = Assert pf)")
                          .Read();
  EXPECT_THAT(graph.outputs, ElementsAre(graph.Find("guard")));
  EXPECT_EQ(ValueOf(graph, "guard", 3, 5), 1);
  ExpectRefusal(StatusOf(graph, "guard", 7, 5), {"node \"guard\""});
}

TEST(SameDiffFrames, LoopAnyNumberOfTimes) {
  const Graph graph = ModelOf(Counter("i", "n", 1) + LoopVariable("power", "1", 1, "i.go") + R"(
      factor = enter x i=1
      power.new = multiply power.in factor
      y = identity power.exit)")
                          .Read();
  EXPECT_EQ(CountOf(graph, "while"), 1);
  EXPECT_EQ(ValueOf(graph, "y", 2, 0), 1);
  EXPECT_EQ(ValueOf(graph, "y", 2, 5), 32);
  EXPECT_EQ(ValueOf(graph, "i.exit", 2, 5), 5);
  EXPECT_EQ(SlopeOfY(graph, 2, 5), 80);
}

// for i in range(n): for j in range(i): total += x * x if j < 1 else x
TEST(SameDiffFrames, NestLoopsAndBranches) {
  const Graph graph =
      ModelOf(Counter("i", "n", 1) + LoopVariable("total", "0", 1, "i.go") +
              Counter("j", "i.in", 2) + LoopVariable("inner", "total.in", 2, "j.go") + R"(
      first:bool = less j.in 1
      xf xt = switch x first
      square = multiply xt xt
      term = merge xf square
      inner.new = add inner.in term
      total.new = identity inner.exit
      y = identity total.exit)")
          .Read();
  EXPECT_EQ(ValueOf(graph, "y", 5, 4), 3 * 25 + 3 * 5);
  EXPECT_EQ(SlopeOfY(graph, 5, 4), 3 * 10 + 3);
}

TEST(SameDiffFrames, RunALoopOnlyInTheBranchThatHasIt) {
  const Graph graph = ModelOf(LoopVariable("v", "xt", 1, "go") + R"(
      positive:bool = greater x 0
      xf xt = switch x positive
      go:bool = less v n
      v.new = multiply v.in 2
      counter = merge 0 counter
      y = merge v.exit xf)")
                          .Read();
  EXPECT_EQ(ValueOf(graph, "y", 3, 20), 24);
  EXPECT_EQ(ValueOf(graph, "y", -3, 20), -3);  // That loop would never end.
  EXPECT_EQ(SlopeOfY(graph, 3, 20), 8);
}

TEST(SameDiffFrames, CheckAnAssertionInEachIteration) {
  const Graph graph = ModelOf(Counter("i", "n", 1) + LoopVariable("v", "0", 1, "i.go") + R"(
      small:bool = less v.in x
      guard:bool = Assert small
      v.new = add v.in 2 ^guard)")
                          .Read();
  EXPECT_EQ(ValueOf(graph, "v.exit", 5, 3), 6);
  ExpectRefusal(StatusOf(graph, "v.exit", 5, 4), {"node \"guard\""});
}

TEST(SameDiffFrames, CarryATensorArrayThroughALoop) {
  FlatModel model = ModelOf(Counter("i", "n", 1) + LoopVariable("flow", "empty", 1, "i.go") + R"(
      array:bool empty = tensorarrayv3 size
      handle:bool = enter array i=1
      at:int32 = cast i.in i=9
      item = multiply x i.in
      flow.new = tensorarraywritev3 handle at item flow.in
      count:int32 = tensorarraysizev3 array flow.exit
      places:int32 = range count
      items = tensorarraygatherv3 array places flow.exit
      y = reduce_sqnorm items)");
  model.AddLeaf("size", VarType::Constant, Tensor::Scalar(kInt32, 1));
  const Graph graph = model.Read();
  EXPECT_THAT(RunOutputs(graph, {"items"}, Feed(2, 4))[0].ToDoubles(), ElementsAre(0, 2, 4, 6));
  EXPECT_EQ(SlopeOfY(graph, 2, 4), 2 * 2 * (1 + 4 + 9));
}

TEST(SameDiffFrames, FillAndEmptyTensorArraysInEveryWay) {
  FlatModel model = ModelOf(R"(
      array:bool empty = tensorarrayv3
      scattered = tensorarrayscatterv3 array order rows empty
      stacked = tensorarraygatherv3 array all scattered
      unstacked = tensorarrayscatterv3 array all rows empty
      item = tensorarrayreadv3 array index unstacked
      pieces = tensorarraysplitv3 array rows lengths empty
      joined sizes:int64 = tensorarrayconcatv3 array pieces
      unordered = tensorarrayreadv3 array index)");
  model.AddLeaf("rows", VarType::Constant, Tensor::FromDoubles({kFloat64, {3, 1}}, {7, 8, 9}));
  model.AddLeaf("order", VarType::Constant, Tensor::FromInts({kInt32, {3}}, {2, 0, 1}));
  model.AddLeaf("lengths", VarType::Constant, Tensor::FromInts({kInt64, {2}}, {1, 2}));
  model.AddLeaf("all", VarType::Constant, Tensor::FromInts({kInt32, {1}}, {-1}));
  model.AddLeaf("index", VarType::Constant, Tensor::Scalar(kInt32, 1));
  const Graph graph = model.Read();
  const std::vector<Tensor> results = RunOutputs(graph, {"stacked", "item", "joined", "sizes"});
  EXPECT_THAT(results[0].ToDoubles(), ElementsAre(8, 9, 7));
  EXPECT_THAT(results[1].ToDoubles(), ElementsAre(8));
  EXPECT_THAT(results[2].ToDoubles(), ElementsAre(7, 8, 9));
  EXPECT_THAT(results[3].ToDoubles(), ElementsAre(1, 2));
  ExpectRefusal(StatusOf(graph, "unordered", 0, 0), {"without a flow token"});
}

TEST(SameDiffFrames, NameWhatHasNoStructuredForm) {
  ExpectRefusal(StatusOf(ModelOf("y = exit x").Read(), "y", 0, 0),
                {"exit that does not end a loop"});
  const Graph unended = ModelOf(Counter("i", "n", 1) + LoopVariable("v", "x", 1, "i.go") +
                                "p:bool = less v.in 1\n dead v.new = switch v.in p")
                            .Read();
  ExpectRefusal(StatusOf(unended, "v.exit", 0, 1), {"does not end"});
  std::string deep = "p0:bool = less x n";
  for (int level = 0; level < 70; ++level) {
    absl::StrAppend(&deep, "\n f", level, ":bool p", level + 1, ":bool = switch p", level, " p",
                    level);
  }
  ExpectRefusal(Guarded([&] { ModelOf(deep).Read(); }), {"nest too deeply"});
}

}  // namespace
}  // namespace flatgrad::importers::samediff
