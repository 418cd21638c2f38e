#include "tests/io/exports/saved.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::HasSubstr;

Tensor Floats(const Shape& shape, uint64_t key = 1) {
  return RandomTensor({kFloat32, shape}, key, 0.1, 1);
}
Tensor Integer(int64_t value) { return Tensor::FromInts({kInt64, {}}, {value}); }

// A function of `inputs`, whose outputs `write` gives.
Graph Function(const char* name, GraphBuilder::Names inputs,
               absl::FunctionRef<std::vector<std::string>(GraphBuilder&)> write) {
  GraphBuilder builder(name);
  for (const absl::string_view input : inputs) builder.Input(input);
  for (const std::string& output : write(builder)) builder.Output(output);
  return Built(std::move(builder));
}

using Names = std::vector<std::string>;

std::string Layer(GraphBuilder& f) { return f.Apply("tanh", {f.Apply("matmul", {"h", "w"})}); }

GraphBuilder WithInputs() {
  GraphBuilder g;
  g.Input("x", kFloat32, Shape{kAnySize, 3});
  g.Input("weights", kFloat32, Shape{3, 3});
  g.AddFunction(Function("layer", {"h", "w"}, [](GraphBuilder& f) { return Names{Layer(f)}; }));
  g.AddFunction(Function("halve", {"h", "w"}, [](GraphBuilder& f) {
    return Names{
        f.Apply("multiply", {Layer(f), f.Constant("half", Tensor::Scalar(kFloat32, 0.25))})};
  }));
  g.AddFunction(Function("large", {"h", "w"}, [](GraphBuilder& f) {
    return Names{f.Apply("greater", {f.Apply("reduce_mean", {"h"}),
                                     f.Constant("bound", Tensor::Scalar(kFloat32, 0.05))})};
  }));
  return g;
}

// One file for each order serves all of `feeds`.
void ExpectSameToSecondOrder(Graph graph, const std::vector<NamedTensors>& feeds,
                             const char* onnx_op) {
  for (int order = 0; order <= 2; ++order) {
    SCOPED_TRACE(order);
    const Saved saved(graph);
    EXPECT_GE(saved.Count(onnx_op), 1);
    EXPECT_THAT(saved.warnings, ::testing::IsEmpty());
    for (const NamedTensors& fed : feeds) saved.ExpectSame(fed, 1e-4);
    graph = WithGradients(graph, {"x", "weights"});
  }
}

std::vector<NamedTensors> Feeds() {
  return {{{"x", Floats({1, 3})}, {"weights", Floats({3, 3}, 2)}},
          {{"x", Floats({5, 3}, 3)}, {"weights", Floats({3, 3}, 4)}},
          {{"x", RandomTensor({kFloat32, {2, 3}}, 5, -1, 0)}, {"weights", Floats({3, 3}, 6)}}};
}

TEST(SavedFlow, ABranchStaysOne) {
  GraphBuilder g = WithInputs();
  g.Output(g.Apply("if", {g.Apply("large", {"x", "weights"}), "x", "weights"}, "y",
                   {{"then", "layer"}, {"else", "halve"}}));
  ExpectSameToSecondOrder(Built(std::move(g)), Feeds(), "If");
}

TEST(SavedFlow, ALoopRunsAsLongAsTheDataSays) {
  GraphBuilder g = WithInputs();
  g.Output(g.Apply("while", {"", "x", "weights"}, "y",
                   {{"cond", "large"}, {"body", "halve"}, {"captured", 1}}));
  ExpectSameToSecondOrder(Built(std::move(g)), Feeds(), "Loop");
}

TEST(SavedFlow, ALoopCollectsAsManyRowsAsItIsToldAndMayHoldABranch) {
  GraphBuilder g = WithInputs();
  g.AddFunction(Function("step", {"i", "h", "w"}, [](GraphBuilder& f) {
    f.Apply("if", {f.Apply("large", {"h", "w"}), "h", "w"}, "next",
            {{"then", "halve"}, {"else", "layer"}});
    return Names{"next", f.Apply("multiply", {"next", f.Apply("cast_like", {"i", "h"})})};
  }));
  g.AddNode("while", {g.Input("count", kInt64, Shape()), "x", "weights"}, {"last", "rows"},
            {{"body", "step"}, {"captured", 1}, {"counter", true}});
  g.Output("last");
  g.Output("rows");
  std::vector<NamedTensors> feeds = Feeds();
  for (int index = 0; index < 3; ++index) feeds[index]["count"] = Integer(2 * index);
  ExpectSameToSecondOrder(Built(std::move(g)), feeds, "Loop");
}

TEST(SavedFlow, AScanTakesAnyNumberOfRows) {
  GraphBuilder g = WithInputs();
  g.AddFunction(Function("cell", {"state", "row", "w"}, [](GraphBuilder& f) {
    f.Apply("add", {"state", "row"}, "h");
    const std::string next = Layer(f);
    return Names{next, f.Apply("square", {next})};
  }));
  g.AddNode("scan", {g.Constant("start", Floats({3})), "x", "weights"}, {"last", "rows"},
            {{"body", "cell"}, {"captured", 1}});
  g.Output(g.Apply("add", {"last", g.Apply("reduce_mean", {"rows"})}));
  ExpectSameToSecondOrder(Built(std::move(g)), Feeds(), "Loop");
}

TEST(SavedFlow, WhatALoopCarriesMayGrowButThenHasNoGradient) {
  GraphBuilder g = WithInputs();
  g.AddFunction(Function("append", {"h", "w"}, [](GraphBuilder& f) {
    const std::string mean =
        f.Apply("reduce_mean", {Layer(f)}, "", {{"axes", 0}, {"keep_dims", true}});
    return Names{f.Apply("concat", {"h", mean})};
  }));
  g.Apply("while", {g.Input("count", kInt64, Shape()), "x", "weights"}, "y",
          {{"body", "append"}, {"captured", 1}});
  g.Output(g.Apply("reduce_variance", {"y"}));
  const Graph graph = Built(std::move(g));
  const Saved saved(graph);
  int64_t count = 0;
  for (NamedTensors fed : Feeds()) {
    fed["count"] = Integer(count++);
    saved.ExpectSame(fed);
  }
  ExpectRefusal(Guarded([&] { Saved(WithGradients(graph, {"x"})); }),
                {"\"y\"", "changes its shape"});
}

TEST(SavedFlow, ABranchThatOnlySomeSizesCanTakeIsNeverTakenWrongly) {
  GraphBuilder g = WithInputs();
  g.AddFunction(Function("flat", {"h", "w"}, [](GraphBuilder& f) {
    return Names{f.Apply("reshape", {"h"}, "", {{"shape", 300}})};
  }));
  const std::string is_hundred =
      g.Apply("equals", {g.Apply("size", {"x"}), g.Constant("n", Integer(300))});
  g.Output(g.Apply("if", {is_hundred, "x", "weights"}, "y", {{"then", "flat"}, {"else", "layer"}}));
  const Saved saved(Built(std::move(g)));
  NamedTensors fed = Feeds()[1];
  saved.ExpectSame(fed);
  fed["x"] = Floats({100, 3});
  EXPECT_THAT(Guarded([&] { RunPlan(saved.read, fed); }).ToString(),
              HasSubstr("saved for other sizes"));
}

}  // namespace
}  // namespace flatgrad::testing
