// Graphs that parse, and that a careless reading would crash on. The fuzzers' findings belong here.
#include <gmock/gmock.h>

#include "base/refusal.h"
#include "io/models/fg/fg.h"
#include "runtime/execute/sessions/request.h"

namespace flatgrad::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The value "y" of a graph with these nodes and functions, and with the inputs below.
absl::StatusOr<Tensor> ValueOf(absl::string_view nodes, absl::string_view functions = "",
                               const ops::RunControl& control = {}) {
  const std::string text = absl::StrCat(R"({inputs: [
      {name: "zero", dtype: "float32", shape: [], values: [0]},
      {name: "x", dtype: "float32", shape: [], values: [2]},
      {name: "wide", dtype: "float64", shape: [], values: [3]}],
      outputs: ["y"], nodes: [)",
                                        nodes, "], functions: [", functions, "]}");
  return Guarded([&] {
    const Graph graph = ReadFgJson(text);
    runtime::Request request = runtime::RequestValues(graph, graph.outputs);
    request.control = control;
    runtime::BoundRequest bound(std::move(request), {});
    bound.Run();
    return bound.Results().at("y");
  });
}

TEST(HostileGraphs, DifferentiateTwiceThroughAnUpstreamOfAnotherDType) {
  // The slope of wide * exp(zero) in zero, times x.
  const auto y =
      ValueOf(R"({op: "exp_bp_bp", inputs: ["zero", "wide", "x"], outputs: ["y", "dwide"]})");
  ASSERT_TRUE(y.ok()) << y.status();
  EXPECT_THAT(y->ToDoubles(), ElementsAre(6));
}

TEST(HostileGraphs, CanBeCancelledWhileTheyArePlanned) {
  constexpr char kNodes[] = R"({op: "exp", inputs: ["x"], outputs: ["h"]},
                               {op: "reshape", inputs: ["h"], outputs: ["y"], attrs: {shape: [7]}})";
  EXPECT_TRUE(absl::IsInvalidArgument(ValueOf(kNodes).status()));
  const std::atomic<bool> cancelled = true;  // So planning never gets as far as that mistake.
  EXPECT_TRUE(absl::IsCancelled(ValueOf(kNodes, "", {.cancelled = &cancelled}).status()));
}

struct Refused {
  const char* message;
  const char* nodes;
  const char* functions = "";
};

constexpr Refused kRefused[] = {
    // Patterns are matched before any node is checked.
    {"may not be left out", R"({op: "multiply", inputs: ["", "x"], outputs: ["y"]})"},
    // No function names itself, but the partner of f runs g_bp, which runs the partner of f.
    {"calls itself", R"({op: "f_bp", inputs: ["x", "x"], outputs: ["y"]})", R"(
     {name: "f", inputs: [{name: "a"}], outputs: ["z"],
      nodes: [{op: "g", inputs: ["a"], outputs: ["z"]}]},
     {name: "g", inputs: [{name: "a"}], outputs: ["a"]},
     {name: "g_bp", inputs: [{name: "a"}, {name: "u"}], outputs: ["z"],
      nodes: [{op: "f_bp", inputs: ["a", "u"], outputs: ["z"]}]})"},
    // Orders add up through calls.
    {"of order 9", R"({op: "f_bp_bp_bp_bp_bp", inputs: ["x"], outputs: ["y"]})", R"(
     {name: "f", inputs: [{name: "a"}], outputs: ["z"],
      nodes: [{op: "g_bp_bp_bp_bp", inputs: ["a"], outputs: ["z"]}]},
     {name: "g", inputs: [{name: "a"}], outputs: ["a"]})"},
    // A loop looks into its body, which only a partner of a function in a function leads to.
    {"the op takes 2 inputs", R"({op: "f_bp", inputs: ["x", "x"], outputs: ["y"]})", R"(
     {name: "f", inputs: [{name: "a"}], outputs: ["z"],
      nodes: [{op: "g", inputs: ["a"], outputs: ["z"]}]},
     {name: "g", inputs: [{name: "a"}], outputs: ["a"]},
     {name: "g_bp", inputs: [{name: "a"}, {name: "u"}], outputs: ["z"],
      constants: [{name: "n", dtype: "int64", shape: [], values: [1]}],
      nodes: [{op: "while", inputs: ["n", "a"], outputs: ["z"],
               attrs: {body: "body", captured: 1, counter: true}}]},
     {name: "body", inputs: [{name: "i"}, {name: "a"}], outputs: ["z"],
      nodes: [{op: "gather", inputs: ["i"], outputs: ["z"]}]})"},
};

TEST(HostileGraphs, AreRefusedWithTheirCause) {
  for (const auto& [message, nodes, functions] : kRefused) {
    EXPECT_THAT(std::string(ValueOf(nodes, functions).status().message()), HasSubstr(message));
  }
}

}  // namespace
}  // namespace flatgrad::testing
