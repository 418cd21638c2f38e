#include "runtime/transform/autodiff/differentiate.h"

#include <gmock/gmock.h>

#include "base/refusal.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Tensor Vector(const std::vector<double>& values) {
  return Tensor::FromDoubles({kFloat64, {std::ssize(values)}}, values);
}

// Makes the gradient of the sum of the graph's outputs its only output.
Graph Differentiated(Graph graph, absl::string_view wrt) {
  graph.outputs =
      runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {graph.Find(wrt)});
  return graph;
}

std::vector<double> Gradient(const Graph& graph, absl::string_view wrt,
                             const std::vector<double>& x) {
  return RunPlan(Differentiated(graph, wrt), {{"x", Vector(x)}})[0].ToDoubles();
}

std::string RefusalOf(absl::FunctionRef<void()> work) {
  return std::string(GuardedStatus(work).message());
}

// A function of `a`, and of `g` if it is a partner, that applies one op.
Graph Function(const std::string& name, absl::string_view op, GraphBuilder::Names operands) {
  GraphBuilder function(name);
  function.Input("a");
  if (name.ends_with("_bp")) function.Input("g");
  function.Output(function.Apply(op, operands, "z"));
  return Built(std::move(function));
}

Graph Calling(absl::string_view op, std::vector<Graph> functions) {
  GraphBuilder builder;
  builder.Output(builder.Apply(op, {builder.Input("x")}, "y"));
  for (Graph& function : functions) builder.AddFunction(std::move(function));
  return Built(std::move(builder));
}

Graph Cube() {
  GraphBuilder builder;
  builder.Output(builder.Apply(
      "multiply", {builder.Apply("multiply", {builder.Input("x"), "x"}, "h"), "x"}, "y"));
  return Built(std::move(builder));
}

TEST(Differentiate, PairsEachNodeWithOnePartnerAndSumsFanIn) {
  const Graph graph = Differentiated(Cube(), "x");
  std::vector<std::string> ops;
  for (const Node& node : graph.nodes) ops.push_back(node.op);
  EXPECT_THAT(ops, ElementsAre("multiply", "multiply", "ones_like", "multiply_bp", "multiply_bp",
                               "sum_gradients", "identity"));
  EXPECT_EQ(graph.NameOf(graph.outputs[0]), "x.grad");
  EXPECT_THAT(Gradient(Cube(), "x", {2, -1}), ElementsAre(12, 3));
}

TEST(Differentiate, ReachesIntermediateValuesAndEveryOrder) {
  EXPECT_THAT(Gradient(Cube(), "h", {2, -1}), ElementsAre(2, -1));
  const Graph second = Differentiated(Differentiated(Cube(), "x"), "x");
  EXPECT_EQ(second.NameOf(second.outputs[0]), "x.grad_2");
  EXPECT_THAT(Gradient(second, "x", {2, 0}), ElementsAre(6, 6));
}

TEST(Differentiate, GivesZeroWhereTheBranchNotTakenIsInfinite) {
  GraphBuilder builder;
  builder.Input("x");
  builder.Constant("one", Tensor::Scalar(kFloat64, 1));
  builder.Output(
      builder.Apply("where", {builder.Apply("greater", {"x", "one"}), builder.Apply("log", {"x"}),
                              builder.Apply("mergeadd", {"x", "x", "x"})}));
  EXPECT_THAT(Gradient(Built(std::move(builder)), "x", {0, -1, 2}), ElementsAre(3, 3, 0.5));
}

TEST(Differentiate, GivesABoolZerosOfItsOwnDTypeAndSumsThem) {
  GraphBuilder partner;
  partner.AddNode("multiply_bp", {partner.Input("mask"), partner.Input("x"), "x"}, {"dmask", "dx"});
  partner.Output("dmask");
  const NamedTensors fed = {{"mask", Tensor::FromInts({kBool, {2}}, {1, 0})},
                            {"x", Vector({3, 4})}};
  EXPECT_TRUE(RunPlan(Built(std::move(partner)), fed)[0].Identical(Tensor::Zeros({kBool, {2}})));

  GraphBuilder twice;
  twice.Apply("cast", {twice.Input("x")}, "mask", {{"dtype", kBool}});
  twice.Output(twice.Apply("multiply", {twice.Apply("multiply", {"x", "mask"}), "mask"}));
  EXPECT_THAT(Gradient(Built(std::move(twice)), "x", {0, 5}), ElementsAre(0, 1));
}

TEST(Differentiate, GivesZerosToAValueThatTheLossDoesNotRead) {
  GraphBuilder builder;
  builder.Output(builder.Apply("exp", {builder.Input("x")}));
  builder.Parameter("unused", Vector({1, 2, 3}));
  EXPECT_THAT(Gradient(Built(std::move(builder)), "unused", {1}), ElementsAre(0, 0, 0));
}

TEST(Differentiate, NamesTheNodeThatCutsTheOnlyPath) {
  GraphBuilder builder;
  builder.Output(builder.Apply("cast",
                               {builder.Apply("mergemaxindex", {builder.Input("x"), "x"}, "pick")},
                               "loss", {{"dtype", kFloat64}}));
  const Graph graph = Built(std::move(builder));
  EXPECT_THAT(
      RefusalOf([&] { Differentiated(graph, "x"); }),
      AllOf(HasSubstr("cannot differentiate \"loss\""), HasSubstr("\"pick\" (mergemaxindex)")));
}

TEST(Functions, DifferentiateThroughTheirBody) {
  EXPECT_THAT(Gradient(Calling("f", {Function("f", "square", {"a"})}), "x", {3}), ElementsAre(6));
}

TEST(Functions, UseTheirOwnPartnerAlsoInsideAnotherFunction) {
  const std::vector<Graph> functions = {Function("f", "square", {"a"}),
                                        Function("f_bp", "add", {"a", "g"}),
                                        Function("outer", "f", {"a"})};
  EXPECT_THAT(Gradient(Calling("f", functions), "x", {3}), ElementsAre(4));
  EXPECT_THAT(Gradient(Calling("outer", functions), "x", {3}), ElementsAre(4));
  EXPECT_THAT(Gradient(Differentiated(Calling("outer", functions), "x"), "x", {3}), ElementsAre(1));
}

TEST(Functions, RefuseAPartnerOfTheWrongShape) {
  const Graph graph =
      Calling("f", {Function("f", "square", {"a"}), Function("f_bp", "reduce_sum", {"g"})});
  EXPECT_THAT(RefusalOf([&] {
                Gradient(graph, "x", {1, 2});
              }),
              AllOf(HasSubstr("\"f_bp\" gives float64[]"), HasSubstr("float64[2]")));
}

TEST(Functions, RefuseRecursionDeepNestingAndExplosion) {
  const auto refusal = [](std::vector<Graph> functions) {
    return RefusalOf([&] { RunPlan(Calling("f0", std::move(functions)), {{"x", Vector({1})}}); });
  };
  EXPECT_THAT(refusal({Function("f0", "f1", {"a"}), Function("f1", "f0", {"a"})}),
              HasSubstr("calls itself"));
  std::vector<Graph> deep;
  std::vector<Graph> doubling;
  for (int level = 0; level < 100; ++level) {
    const std::string next = absl::StrCat("f", level + 1);
    deep.push_back(Function(absl::StrCat("f", level), next, {"a"}));
    GraphBuilder twice(absl::StrCat("f", level));
    twice.Output(twice.Apply(next, {twice.Apply(next, {twice.Input("a")})}));
    if (level < 40) doubling.push_back(Built(std::move(twice)));
  }
  EXPECT_THAT(refusal(deep), HasSubstr("nest more than"));
  EXPECT_THAT(refusal(doubling), HasSubstr("expand to more than"));
}

TEST(Differentiate, NeedsNoStackForALongChain) {
  constexpr int kLength = 60001;
  GraphBuilder builder;
  builder.Input("x");
  for (int link = kLength; link > 0; --link) {
    builder.Apply("neg", {link == 1 ? "x" : absl::StrCat("v", link - 1)}, absl::StrCat("v", link));
  }
  builder.Output(absl::StrCat("v", kLength));
  EXPECT_THAT(Gradient(Built(std::move(builder)), "x", {5}), ElementsAre(-1));
}

}  // namespace
}  // namespace flatgrad::testing
