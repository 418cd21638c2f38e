#include "runtime/transform/weights/function_parameters.h"

#include "io/models/fg/fg.h"
#include "runtime/execute/sessions/request.h"
#include "tests/graph/helpers.h"

namespace flatgrad::runtime {
namespace {

// y = x * w, where w is 3.
Graph Tripling() {
  return ReadFgJson(R"({"inputs": [{"name": "x"}], "outputs": ["y"],
      "parameters": [{"name": "w", "dtype": "float32", "shape": [], "values": [3]}],
      "nodes": [{"op": "multiply", "inputs": ["x", "w"], "outputs": ["y"]}]})");
}

// Of y, at x = 1.
double Slope(const Graph& graph, const std::string& name) {
  BoundRequest run(
      RequestGradients(graph, SeedsFor({graph.Find("y")}), {graph.Find(name)}, {}, nullptr),
      {{"x", Tensor::Scalar(kFloat32, 1)}});
  run.Run();
  return run.Results().at(name).DoubleAt(0);
}

Graph Calling(const std::string& op) {
  return ReadFgJson(R"({"inputs": [{"name": "x"}], "outputs": ["y"], "nodes": [{"op": ")" + op +
                    R"(", "inputs": ["x"], "outputs": ["y"]}]})");
}

TEST(FunctionParameters, TrainThroughOtherFunctionsInAnyOrderOfAdding) {
  for (const bool inner_first : {false, true}) {
    Graph graph = Calling("outer");
    std::vector<std::string> handed;
    if (inner_first) AddFunction(graph, "inner", Tripling(), handed);
    AddFunction(graph, "outer", Calling("inner"), handed);
    if (!inner_first) AddFunction(graph, "inner", Tripling(), handed);
    EXPECT_EQ(Slope(graph, "inner/w"), 1);
    EXPECT_EQ(Slope(graph, "x"), 3);
  }
}

TEST(FunctionParameters, AreCapturedByALoopAndItsCondition) {
  Graph graph = ReadFgJson(R"({"inputs": [{"name": "x"}], "outputs": ["y"], "nodes": [
      {"op": "while", "inputs": ["", "x"], "outputs": ["y"], "attrs": {"body": "step", "cond": "small"}}]})");
  std::vector<std::string> handed;
  AddFunction(graph, "step", Tripling(), handed);
  AddFunction(graph, "small", ReadFgJson(R"({"inputs": [{"name": "x"}], "outputs": ["go"],
      "constants": [{"name": "ten", "dtype": "float32", "shape": [], "values": [10]}],
      "nodes": [{"op": "less", "inputs": ["x", "ten"], "outputs": ["go"]}]})"),
              handed);
  EXPECT_EQ(Slope(graph, "step/w"), 27);  // Of w to the power 3.
}

TEST(FunctionParameters, AreRefusedBehindAPartnerThatKnowsNothingOfThem) {
  Graph graph = Calling("f");
  std::vector<std::string> handed;
  AddFunction(graph, "f", Tripling(), handed);
  ExpectRefusal(Guarded([&] { AddFunction(graph, "f_bp", Calling("relu"), handed); }),
                {"\"f\"", "own partner"});
}

}  // namespace
}  // namespace flatgrad::runtime
