// ONNX's subgraphs, sequences and optionals, from the text form to results worked out by hand.
#include <gmock/gmock.h>
#include <onnx/defs/parser.h>

#include "base/refusal.h"
#include "io/models/model_file.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// This parser knows only tensors' types, and the reader ignores those that subgraphs declare.
Graph Read(absl::string_view graph, int opset = 17) {
  onnx::ModelProto model;
  const std::string text =
      absl::StrCat("<ir_version: 8, opset_import: [\"\" : ", opset, "]>", graph);
  const auto parsed = onnx::OnnxParser::Parse(model, text.c_str());
  Require(parsed.IsOK(), parsed.ErrorMessage());
  testing::KeepSeed("onnx", model.SerializeAsString());
  return OrRefuse(ReadGraph(SharedBytes::Own(model.SerializeAsString())));
}

Tensor Reals(Shape shape, const std::vector<double>& values) {
  return Tensor::FromDoubles({kFloat64, std::move(shape)}, values);
}

// Holds the plan against the reference evaluator and finite differences, and gives all outputs.
std::vector<double> Checked(const Graph& graph, const NamedTensors& fed) {
  ExpectGradientsMatchDifferences(graph, fed);
  std::vector<double> values;
  for (const Tensor& output : ExpectPlanMatchesReference(graph, fed, 1e-12)) {
    for (const double value : output.ToDoubles()) values.push_back(value);
  }
  return values;
}

std::string ErrorOf(absl::string_view graph) {
  const NamedTensors fed = {{"x", Reals({2}, {1, 2})}, {"c", Tensor::Scalar(kBool, 0)}};
  return std::string(Guarded([&] { RunPlan(Read(graph), fed); }).message());
}

TEST(OnnxFlow, NestedBodiesUseOuterValuesAndReuseNames) {
  const Graph graph = Read(R"(g (double[2] x, int64 n) => (double[2] y, double[N, 2] rows) {
    y, rows = Loop (n, , x) <body = b (int64 i, bool c, double[2] v) => (bool c, double[2] w, double[2] v) {
      one = Constant <value = int64 {1}> ()
      first = Less (i, one)
      w = If (first) <then_branch = t () => (double[2] r) { r = Add (v, x) },
                      else_branch = e () => (double[2] r) { r = Mul (v, x) }>
    }>
  })");
  const Tensor x = Reals({2}, {2, 3});
  EXPECT_THAT(Checked(graph, {{"x", x}, {"n", Tensor::Scalar(kInt64, 2)}}),
              ElementsAre(8, 18, 2, 3, 4, 6));
  EXPECT_EQ(RunPlan(graph, {{"x", x}, {"n", Tensor::Scalar(kInt64, 0)}})[1].shape(), (Shape{0, 2}));
  EXPECT_EQ(graph.nodes.back().attrs.Find("cond"), nullptr) << "a counted loop needs no condition";
}

TEST(OnnxFlow, ScanTakesAxesAndDirections) {
  const Graph graph = Read(R"(g (double[2] h, double[2, 3] x) => (double[2] last, double[2, 3] y) {
    last, y = Scan (h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
                           scan_output_axes = [1], scan_output_directions = [1],
        body = b (double[2] s, double[2] r) => (double[2] t, double[2] t) { t = Add (s, r) }>
  })");
  EXPECT_THAT(
      Checked(graph, {{"h", Reals({2}, {0, 10})}, {"x", Reals({2, 3}, {1, 2, 3, 4, 5, 6})}}),
      ElementsAre(6, 25, 6, 5, 3, 25, 21, 16));
}

TEST(OnnxFlow, SequencesGoThroughLoopsAndMaps) {
  const Graph graph = Read(R"(g (double[3] x) => (double[N] y) {
    one = Constant <value = int64 {1}> ()
    items = SplitToSequence <keepdims = 0> (x, one)
    n = SequenceLength (items)
    empty = SequenceEmpty <dtype = 11> ()
    full = Loop (n, , empty) <body = b (int64 i, bool c, double s) => (bool c, double u) {
      item = SequenceAt (items, i)
      t = SequenceInsert (s, item)
      u = Identity (t)
    }>
    scaled = SequenceMap (full, x) <body = m (double a, double[3] v) => (double[3] p) { p = Mul (a, v) }>
    shorter = SequenceErase (scaled, one)
    y = ConcatFromSequence <axis = 0> (shorter)
  })");
  EXPECT_THAT(Checked(graph, {{"x", Reals({3}, {1, 2, 3})}}), ElementsAre(1, 2, 3, 3, 6, 9));
}

TEST(OnnxFlow, AnOptionalMayBeEmptyInOneBranch) {
  constexpr absl::string_view kModel = R"(g (bool c, double[2] x) => (double[2] y) {
    o = If (c) <then_branch = t () => (double[2] a) { a = Optional (x) },
                else_branch = e () => (double[2] b) { b = Optional () }>
    y = OptionalGetElement (o)
  })";
  EXPECT_THAT(Checked(Read(kModel), {{"c", Tensor::Scalar(kBool, 1)}, {"x", Reals({2}, {1, 2})}}),
              ElementsAre(1, 2));
  EXPECT_THAT(ErrorOf(kModel), HasSubstr("the optional is empty"));
}

TEST(OnnxFlow, EachIterationDrawsNewRandomNumbers) {
  const Graph graph = Read(R"(g (int64 n) => (float[N, 1] y) {
    y = Loop (n) <body = b (int64 i, bool c) => (bool c, float[1] r) {
      r = RandomUniform <shape = [1]> ()
    }>
  })");
  const Tensor y = ExpectPlanMatchesReference(graph, {{"n", Tensor::Scalar(kInt64, 2)}}, 0)[0];
  EXPECT_NE(y.DoubleAt(0), y.DoubleAt(1));
}

TEST(OnnxFlow, AWeightInsideABranchIsAParameter) {
  const Graph graph = Read(R"(g (bool c, float[2] x) => (float[2] y) {
    y = If (c) <then_branch = t () => (float[2] a) <float[2] w = {2, 3}> { a = Mul (x, w) },
                else_branch = e () => (float[2] x) { unused = Neg (x) }>
  })");
  EXPECT_THAT(graph.LeavesOf(LeafKind::kParameter), ElementsAre(graph.Find("w")));
}

TEST(OnnxFlow, RefusesWhatDoesNotFit) {
  const auto error_of = [](absl::string_view nodes) {
    return ErrorOf(absl::StrCat("g (bool c, double[2] x) => (double[2] y) {", nodes, "}"));
  };
  EXPECT_THAT(error_of("s = SequenceConstruct (x) y = Neg (s)"), HasSubstr("as a tensor"));
  EXPECT_THAT(error_of("y = SequenceLength (x)"), HasSubstr("no sequence"));
  EXPECT_THAT(error_of("y = If (c)"), HasSubstr("\"then_branch\" is missing"));
  EXPECT_THAT(error_of("y = Loop (c, c, x) <body = b (int64 i) => (bool c) { z = Neg (i) }>"),
              HasSubstr("has 1 inputs, but must have 3"));
  EXPECT_THAT(error_of(R"(z = If (c) <then_branch = t () => (double[2] a) { a = Neg (x) },
                                      else_branch = e () => (double[2] b) { b = Abs (x) }>
                          y = Add (z, a))"),
              HasSubstr("\"a\" is used outside the subgraph"));
}

}  // namespace
}  // namespace flatgrad::testing
