#include "graph/graph.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/graph_builder.h"
#include "runtime/transform/values/first_weights.h"
#include "tests/graph/helpers.h"

namespace flatgrad {
namespace {

// Builds a graph with the input "pixels" and whatever `add` adds.
absl::StatusOr<Graph> BuildWith(absl::FunctionRef<void(GraphBuilder&)> add) {
  GraphBuilder builder;
  builder.Input("pixels", kFloat32, Shape{kAnySize, 2});
  add(builder);
  return std::move(builder).Build();
}

void ExpectMistake(absl::FunctionRef<void(GraphBuilder&)> add,
                   const std::vector<std::string>& words) {
  ExpectRefusal(BuildWith(add).status(), words);
}

std::vector<std::string> NodeNames(const Graph& graph) {
  std::vector<std::string> names(graph.nodes.size());
  std::ranges::transform(graph.nodes, names.begin(), &Node::name);
  return names;
}

Graph Negation(const std::string& name) {
  GraphBuilder builder(name);
  builder.Output(builder.Apply("neg", {builder.Input("a")}));
  return ValueOrFail(std::move(builder).Build());
}

TEST(GraphBuilder, MovesProducersForwardAndOtherwiseKeepsTheOrder) {
  const Graph graph = ValueOrFail(BuildWith([](GraphBuilder& builder) {
    builder.Apply("neg", {"pixels"}, "first");
    builder.Apply("add", {"late", "first"}, "sum");
    builder.Apply("exp", {"pixels"}, "last");
    builder.Apply("log", {"pixels"}, "late");
  }));
  EXPECT_THAT(NodeNames(graph), ElementsAre("first", "late", "sum", "last"));
}

TEST(GraphBuilder, OrdersALongChainListedInReverse) {
  constexpr int kLength = 200'000;  // Deeper than any stack allows a recursive walk.
  const Graph graph = ValueOrFail(BuildWith([](GraphBuilder& builder) {
    for (int i = kLength; i > 0; --i) {
      builder.Apply("neg", {i == 1 ? "pixels" : absl::StrCat(i - 1)}, absl::StrCat(i));
    }
  }));
  ASSERT_EQ(graph.nodes.size(), kLength);
  for (int i = 0; i < kLength; ++i) ASSERT_EQ(graph.nodes[i].name, absl::StrCat(i + 1));
}

TEST(GraphBuilder, TakesAnEmptyNameForALeftOutOperandOrOutput) {
  const Graph graph = ValueOrFail(BuildWith([](GraphBuilder& builder) {
    builder.AddNode("split", {"pixels", ""}, {"", "second"});
  }));
  EXPECT_THAT(graph.nodes[0].inputs, ElementsAre(graph.Find("pixels"), kNoValue));
  EXPECT_THAT(graph.nodes[0].outputs, ElementsAre(kNoValue, graph.Find("second")));
  EXPECT_EQ(graph.nodes[0].name, "second");
}

TEST(GraphBuilder, NamesTheNodesOfACycleAndNoOthers) {
  const absl::Status status = BuildWith([](GraphBuilder& builder) {
                                builder.Apply("exp", {"egg"}, "bystander");
                                builder.Apply("add", {"pixels", "hen"}, "egg");
                                builder.Apply("neg", {"egg"}, "hen");
                              }).status();
  ExpectRefusal(status, {"cycle of length 2", "\"egg\" (add)", "\"hen\" (neg)"});
  EXPECT_EQ(status.message().find("bystander"), absl::string_view::npos);
  ExpectMistake([](auto& builder) { builder.Apply("neg", {"a"}, "a"); }, {"cycle of length 1"});
}

TEST(GraphBuilder, RefusesValuesWithoutExactlyOneSource) {
  ExpectMistake([](auto& builder) { builder.Apply("neg", {"pixles"}, "y"); },
                {"node \"y\" (neg) reads \"pixles\"", "Did you mean \"pixels\"?"});
  ExpectMistake([](auto& builder) { builder.Output("y"); }, {"outputs", "\"y\""});
  ExpectMistake([](auto& builder) { builder.Loss("y"); }, {"loss", "\"y\""});
  ExpectMistake([](auto& builder) { builder.Input("pixels"); }, {"\"pixels\" is defined twice"});
  ExpectMistake(
      [](auto& builder) {
        builder.AddNode("split", {"pixels"}, {"y", "y"});
      },
      {"\"y\" is defined twice"});
  ExpectMistake([](auto& builder) { builder.AddNode("neg", {"pixels"}, {}); }, {"no outputs"});
}

TEST(GraphBuilder, RefusesLeavesThatDoNotFitTheirDeclarations) {
  const Tensor pair = Tensor::Zeros({kFloat32, {2}});
  ExpectMistake([](auto& builder) { builder.Input(""); }, {"no name"});
  ExpectMistake([](auto& builder) { builder.Input("x", kInt8, Shape{-2}); }, {"\"x\"", "negative"});
  ExpectMistake([](auto& builder) { builder.Constant("c", Tensor()); }, {"\"c\"", "no values"});
  ExpectMistake([&](auto& builder) { builder.Input("x", kFloat32, Shape{3}, pair); },
                {"\"x\"", "declared as float32[3]", "default is float32[2]"});
  ExpectMistake([&](auto& builder) { builder.Input("x", kInt32, std::nullopt, pair); },
                {"declared as int32[2]"});
  ExpectMistake(
      [](auto& builder) {
        builder.Parameter("w", {kFloat32, {kAnySize}}, "zeros");
      },
      {"\"w\"", "negative"});
  ExpectMistake(
      [](auto& builder) {
        builder.Parameter("w", {kFloat32, {2}}, "xavier");
      },
      {"\"xavier\"", "glorot_uniform"});
  ExpectMistake(
      [](auto& builder) {
        builder.Parameter("w", {kInt32, {2}}, "uniform");
      },
      {"draws floats", "int32"});
}

TEST(GraphBuilder, RefusesFunctionsThatCouldNotBeCalled) {
  ExpectMistake([](auto& builder) { builder.AddFunction(Negation("")); }, {"no name"});
  ExpectMistake(
      [](auto& builder) {
        builder.AddFunction(Negation("f"));
        builder.AddFunction(Negation("f"));
      },
      {"function \"f\" is defined twice"});
  Graph nesting = Negation("f");
  nesting.functions.push_back(Negation("g"));
  ExpectMistake([&](auto& builder) { builder.AddFunction(nesting); }, {"functions of its own"});
  Graph learning = Negation("f");
  learning.AppendLeaf(LeafKind::kParameter, "w", Tensor::Scalar(kFloat32, 1));
  ExpectMistake([&](auto& builder) { builder.AddFunction(learning); }, {"holds parameters"});
}

TEST(Graph, MakesEveryAddedNameUnique) {
  Graph graph;
  for (ValueId value = 0; value < 100; ++value) {
    ASSERT_EQ(graph.AddUnique("x"), value);
    ASSERT_EQ(graph.Find(graph.NameOf(value)), value);
  }
  EXPECT_EQ(graph.NameOf(1), "x_2");
  graph.Rename(0, "y");
  EXPECT_EQ(graph.Find("x"), kNoValue);
  EXPECT_EQ(graph.Find("y"), 0);
}

TEST(Graph, FindsOnlyWhatATargetDependsOn) {
  const Graph graph = ValueOrFail(BuildWith([](GraphBuilder& builder) {
    builder.Apply("neg", {"pixels"}, "a");
    builder.Apply("exp", {"pixels"}, "aside");
    builder.Apply("log", {"a"}, "b");
  }));
  EXPECT_THAT(graph.Ancestors({graph.Find("b")}), ElementsAre(true, true, false, true));
  EXPECT_THAT(graph.Producers(), ElementsAre(-1, 0, 1, 2));
}

std::vector<double> Drawn(const std::string& initializer, uint64_t seed = 1,
                          const std::string& name = "w") {
  Graph graph = ValueOrFail(BuildWith([&](GraphBuilder& builder) {
    builder.Parameter(name, {kFloat64, {200, 100}}, initializer);
  }));
  InitializeParameters(graph, seed);
  return graph.leaves.back().data.ToDoubles();
}

double Moment(const std::vector<double>& values, int order) {
  double sum = 0;
  for (const double value : values) sum += std::pow(value, order);
  return sum / static_cast<double>(values.size());
}

TEST(Initializer, FillsTheDocumentedRangeEvenly) {
  const std::pair<std::string, double> bounds[] = {{"uniform", std::sqrt(1.0 / 200)},
                                                   {"glorot_uniform", std::sqrt(6.0 / 300)},
                                                   {"he_uniform", std::sqrt(6.0 / 200)}};
  for (const auto& [initializer, bound] : bounds) {
    const std::vector<double> values = Drawn(initializer);
    EXPECT_NEAR(std::ranges::max(values) / bound, 0.9995, 0.0005) << initializer;
    EXPECT_NEAR(std::ranges::min(values) / bound, -0.9995, 0.0005) << initializer;
    EXPECT_NEAR(Moment(values, 2) / (bound * bound), 1.0 / 3, 0.01) << initializer;
  }
  EXPECT_EQ(Drawn("zeros"), std::vector<double>(20'000, 0));
  EXPECT_EQ(Drawn("ones"), std::vector<double>(20'000, 1));
}

TEST(Initializer, NormalHasTheMomentsOfAGaussian) {
  const std::vector<double> values = Drawn("normal");  // Each margin is 4 standard errors.
  EXPECT_NEAR(Moment(values, 1), 0, 0.03);
  EXPECT_NEAR(Moment(values, 2), 1, 0.04);
  EXPECT_NEAR(Moment(values, 4), 3, 0.28);
}

TEST(Initializer, DependsOnTheSeedAndTheName) {
  EXPECT_EQ(Drawn("normal", 1, "w"), Drawn("normal", 1, "w"));
  EXPECT_NE(Drawn("normal", 1, "w"), Drawn("normal", 2, "w"));
  EXPECT_NE(Drawn("normal", 1, "w"), Drawn("normal", 1, "v"));
}

TEST(Attr, ConvertsOnlyWhereNothingIsLost) {
  EXPECT_EQ(Attr(2.0).AsInt(), 2);
  EXPECT_EQ(Attr(3).AsFloat(), 3.0);
  EXPECT_TRUE(Attr(1).AsBool());
  EXPECT_THAT(Attr(4).AsInts(), ElementsAre(4));
  EXPECT_THAT(Attr(std::vector<double>{1, -2}).AsInts(), ElementsAre(1, -2));
  EXPECT_THAT(Attr("same").AsStrings(), ElementsAre("same"));
  EXPECT_TRUE(Attr(Ints{}).AsStrings().empty());
  for (const double real : {2.5, 1e19, std::nan(""), HUGE_VAL}) {
    EXPECT_FALSE(Attr(real).ConvertsTo(AttrType::kInt)) << real;
  }
  EXPECT_FALSE(Attr(2).ConvertsTo(AttrType::kBool));
  EXPECT_FALSE(Attr(Ints{1}).ConvertsTo(AttrType::kInt));
  ExpectRefusal(Guarded([] { Attr("two").AsInt(); }), {"expected an integer", "\"two\""});
}

TEST(Attr, ComparesFloatsByTheirBits) {
  EXPECT_TRUE(Attr(std::nan("")) == Attr(std::nan("")));
  EXPECT_FALSE(Attr(0.0) == Attr(-0.0));
  EXPECT_FALSE(Attr(1) == Attr(1.0));
}

TEST(Attrs, KeepsOneEntryForANameInSortedOrder) {
  Attrs attrs = {{"keep_dims", true}, {"axes", Ints{0, -1}}, {"gone", 0}, {"eps", 1}};
  attrs.Set("eps", 0.25);
  attrs.Erase("gone");
  EXPECT_EQ(attrs.ToString(), "axes=[0,-1] eps=0.25 keep_dims=true");
  ExpectRefusal(Guarded([&] { attrs.at("gone"); }), {"\"gone\" is missing"});
}

}  // namespace
}  // namespace flatgrad
