// All that `Check` finds but wrong partners, and the forms of its result.
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "io/files/input_file.h"
#include "io/models/fg/fg.h"
#include "runtime/transform/values/first_weights.h"
#include "tests/runtime/debug/checked.h"

namespace flatgrad::testing {
namespace {

using ::testing::Not;

TEST(NonFinite, BlamesTheValueThatArrivesAndNotTheOneThatIsMasked) {
  // Both log(0) and sqrt(-1) are in `sum`, but softmax turns only the first into a 0.
  const Graph graph =
      Written("m x: mask = log m; root = sqrt x; sum = add mask root; p = softmax sum: p");
  const NamedTensors masked = {{"m", Floats({0, 1, 1})}, {"x", Floats({1, 2, 3})}};
  EXPECT_THAT(Checked(graph, masked, {.wrt = {"x"}}).faults, IsEmpty());
  const Finding fault =
      OnlyFault(graph, {{"m", Floats({0, 1, 1})}, {"x", Floats({1, 2, -1})}}, {.wrt = {"x"}});
  EXPECT_EQ(fault.pass, "forward");
  EXPECT_EQ(fault.element, Ints{2});
  EXPECT_THAT(fault.path, ElementsAre("root", "sum", "p"));
  EXPECT_THAT(fault.message, HasSubstr(R"("x" = -1)"));
}

TEST(NonFinite, ReportsTheEarlierOfTwoSources) {
  const Graph graph = Written("x: a = log x; b = sqrt x; y = add b a: y");
  EXPECT_EQ(OnlyFault(graph, {{"x", Floats({-1})}}).node, "a");
}

TEST(NonFinite, NamesAnInputThatCameBad) {
  const Finding fault = OnlyFault(Written("x: a = neg x; y = exp a: y"), {{"x", Floats({1, NAN})}});
  EXPECT_EQ(fault.node, "a");
  EXPECT_THAT(fault.values, ElementsAre("x"));
}

TEST(NonFinite, FindsAnOverflowThatFloat64WouldNotHave) {
  EXPECT_EQ(OnlyFault(Written("x: e = exp x; y = log e: y"), {{"x", Floats({100})}}).node, "e");
}

TEST(NonFinite, FollowsAMaskedForwardValueIntoAGradient) {
  const Graph graph = Written("x w: l = log x; p = matmul l w; y = where 0 p 1: y");
  const Finding fault =
      OnlyFault(graph, {{"x", Floats({-1, 1})}, {"w", Floats({1, 2})}}, {.wrt = {"w"}});
  EXPECT_THAT(fault.path, ElementsAre("l", "p (backward)"));
}

TEST(NonFinite, IgnoresAnInfiniteSlopeThatARectifierStops) {
  const CheckResult result =
      Checked(Written("x: r = relu x; y = sqrt r: y"), {{"x", Floats({-1, 4})}}, {.ieee = true});
  EXPECT_THAT(result.faults, IsEmpty());
}

TEST(NonFinite, WarnsOfIeeeRulesOrMakesThemAFault) {
  const Graph graph = Written("x: big = greater x 1; l = log x; y = where big l x: y");
  const NamedTensors inputs = {{"x", Floats({0, 2})}};
  const CheckResult result = Checked(graph, inputs);
  EXPECT_THAT(result.faults, IsEmpty());
  EXPECT_THAT(Listed(result.warnings), ElementsAre("ieee_nan l"));
  EXPECT_EQ(OnlyFault(graph, inputs, {.ieee = true}).pass, "backward");
}

TEST(NonFinite, NamesTheNodeInsideAHandWrittenPartner) {
  Graph graph = Written("x: y = f x: y");
  graph.functions = {Written("x: y = abs x: y", "f"),
                     Written("x g: a = abs x; s = div x a; dx = mul g s: dx", "f_bp")};
  const Finding fault = OnlyFault(graph, {{"x", Floats({0, 2})}});
  EXPECT_EQ(fault.node, "y");
  EXPECT_THAT(fault.message, HasSubstr(R"(In function "f_bp" it starts at node "s")"));
}

TEST(Bodies, NamesTheNodeInAFunctionInABranch) {
  Graph graph = Written("c x: y = if c x: y", "", {{"y", {{"then", "outer"}, {"else", "safe"}}}});
  graph.functions = {Written("x: call = inner x: call", "outer"),
                     Written("x: l = log x: l", "inner"), Written("x: n = neg x: n", "safe")};
  const auto fed = [](double condition) {
    return NamedTensors{{"c", Tensor::Scalar(kBool, condition)}, {"x", Floats({-1})}};
  };
  EXPECT_THAT(Checked(graph, fed(0)).faults, IsEmpty());
  const Finding fault = OnlyFault(graph, fed(1));
  EXPECT_EQ(fault.node, "l");
  ASSERT_EQ(fault.within.size(), 2);
  EXPECT_EQ(fault.within[0].function, "outer");
  EXPECT_EQ(fault.within[1].node, "call");
}

TEST(Bodies, NamesTheFirstIterationOfAScanWhosePartnerIsWrong) {
  Graph graph = Written("h rows w: last all = scan h rows w: last all", "",
                        {{"last", {{"body", "cell"}, {"captured", 1}}}});
  // The partner forgets that abs falls below zero.
  graph.functions = {
      Written("h row w: size = f row; p = mul h w; next = add p size: next p", "cell"),
      Written("x: y = abs x: y", "f"), Written("x g: dx = identity g: dx", "f_bp")};
  NamedTensors inputs = {{"h", Tensor::Scalar(kFloat32, 1)},
                         {"w", Tensor::Scalar(kFloat32, 0.5)},
                         {"rows", Floats({1, 2, 3, 4})}};
  const CheckResult right = Checked(graph, inputs);
  EXPECT_THAT(right.faults, IsEmpty());
  EXPECT_EQ(right.verdicts.right, 4 * 5);
  inputs["rows"] = Floats({1, 2, -3, -4});
  const Finding fault = OnlyFault(graph, inputs);
  EXPECT_EQ(fault.node, "size");
  EXPECT_EQ(fault.within.at(0).iteration, 2);
}

TEST(Bodies, NamesTheIterationOfABodyThatHasItsOwnPartner) {
  Graph graph = Written("n x: y = while n x: y", "", {{"y", {{"body", "f"}}}});
  graph.functions = {Written("x: a = abs x; y = sub a 2: y", "f"),
                     Written("x g: dx = identity g: dx", "f_bp")};
  const Finding fault = OnlyFault(graph, {{"n", Tensor::Scalar(kInt64, 5)}, {"x", Floats({5})}});
  EXPECT_EQ(fault.within.at(0).iteration, 3);
}

TEST(Bodies, ChecksALoopOfAnyLengthAndStopsAnEndlessOne) {
  Graph graph =
      Written("n x: y = while n x: y", "", {{"y", {{"body", "step"}, {"cond", "always"}}}});
  graph.functions = {Written("x: y = sin x: y", "step"),
                     Written("x: go = equals x x: go", "always")};
  const auto fed = [](double count) {
    return NamedTensors{{"n", Tensor::Scalar(kInt64, count)}, {"x", Floats({1})}};
  };
  EXPECT_EQ(Checked(graph, fed(0)).verdicts.right, 1);
  EXPECT_EQ(Checked(graph, fed(50)).verdicts.right, 50);
  const absl::Status endless =
      Check(graph, graph.outputs, fed(1e15), {.max_iterations = 20}).status();
  EXPECT_THAT(std::string(endless.message()), HasSubstr("20"));
}

TEST(Bodies, NamesTheIterationInWhichANodeRefuses) {
  Graph graph = Written("h rows: last = scan h rows: last", "", {{"last", {{"body", "cell"}}}});
  graph.functions = {
      Written("h row: ok = less row 3; kept = assert ok h; y = mul kept row: y", "cell")};
  const NamedTensors inputs = {{"h", Tensor::Scalar(kFloat32, 1)}, {"rows", Floats({1, 2, 3})}};
  EXPECT_THAT(std::string(Check(graph, graph.outputs, inputs, {}).status().message()),
              HasSubstr(R"((scan): iteration 2: node "kept")"));
}

std::vector<std::string> WarningsOf(const char* text, const NamedTensors& inputs) {
  return Listed(Checked(Written(text), inputs).warnings);
}

TEST(Health, NamesTheNodeThatCutsAGradientOff) {
  const NamedTensors inputs = {{"w", Floats({1, 2})}, {"x", Floats({3, 4})}};
  EXPECT_THAT(WarningsOf("w x: a = sin w; cut = stop_gradient a; y = mul cut x: y", inputs),
              ElementsAre("no_gradient cut"));
  EXPECT_THAT(WarningsOf("w x: a = sin w; cut = round a; y = mul cut x: y", inputs),
              ElementsAre("no_gradient cut"));
  EXPECT_THAT(
      WarningsOf("w x: a = sin w; cut = less a 9; n = boolean_not cut; y = where n 1 x: y", inputs),
      ElementsAre("no_gradient cut"));
  EXPECT_THAT(WarningsOf("w x: cut = argmax w; y = gather x cut: y", inputs),
              ElementsAre("no_gradient cut"));
  EXPECT_THAT(WarningsOf("w x: y = mul w x: y", inputs), IsEmpty());
}

TEST(Health, FindsWhereGradientsVanishOrExplode) {
  const NamedTensors inputs = {{"x", Floats({1e-9})}};
  EXPECT_THAT(WarningsOf("x: a = mul x 0.1; b = mul a 1e-4; c = mul b 1e-4: c", inputs),
              ElementsAre("vanishing_gradient b"));
  EXPECT_THAT(WarningsOf("x: a = mul x 10; b = mul a 1e4; c = mul b 1e4: c", inputs),
              ElementsAre("exploding_gradient b", "float16_overflow b"));
}

TEST(Health, FindsDeadAndSaturatedUnits) {
  const char* layer = "x b: s = add x b; r = relu s; t = tanh s: r t";
  NamedTensors inputs = {{"x", RandomTensor({kFloat32, {32, 4}}, 1, -1, 1)},
                         {"b", Floats({0, 0, 0, -9})}};
  EXPECT_THAT(WarningsOf(layer, inputs), IsEmpty());
  inputs["b"] = Floats({0, -9, -9, -9});
  EXPECT_THAT(WarningsOf(layer, inputs), ElementsAre("dead_units r", "saturated_units t"));
}

TEST(Health, NamesOnlyTheStartOfAFloat16Overflow) {
  EXPECT_THAT(WarningsOf("x: a = square x; b = neg a; c = sin b: c", {{"x", Floats({300})}}),
              ElementsAre("float16_overflow a"));
}

TEST(Against, FindsTheFirstValueOrGradientThatDeparts) {
  const Graph graph = Written("x: a = mul x 2; b = square a; y = add b 1: y");
  const NamedTensors inputs = {{"x", Floats({1, 3})}};
  const NamedTensors right = {{"a", Floats({2, 6})},
                              {"b", Floats({4, 36.001})},
                              {"y", Floats({5, 37})},
                              {"a.grad", Floats({4, 12})},
                              {"x", Floats({8, 24})}};
  const CheckResult agreed = Checked(graph, inputs, {.against = right});
  EXPECT_THAT(agreed.faults, IsEmpty());
  EXPECT_THAT(agreed.warnings, IsEmpty());
  EXPECT_EQ(OnlyFault(graph, inputs, {.against = right, .tolerance = 1e-6}).node, "b");
  const auto spoiled = [&](std::initializer_list<const char*> names, const Tensor& array) {
    NamedTensors dump = right;
    for (const char* name : names) dump[name] = array;
    const Finding fault = OnlyFault(graph, inputs, {.against = dump});
    return fault.node + " " + fault.pass;
  };
  EXPECT_EQ(spoiled({"y", "b", "x"}, Floats({4, 30})), "b forward");
  EXPECT_EQ(spoiled({"x", "a.grad"}, Floats({4, NAN})), "b backward");
  EXPECT_EQ(spoiled({"x"}, Floats({8, 25})), "a backward");
  EXPECT_EQ(spoiled({"a"}, Floats({2, 6, 0})), "a forward");
  EXPECT_FALSE(Check(graph, graph.outputs, inputs, {.against = {{"other", Floats({1})}}}).ok());
}

TEST(Result, KeepsNamesAsTextInEveryForm) {
  Graph graph = Written("x: y = log x: y");
  graph.nodes[0].name = "</script><b>\x1b[2J\xff";
  const CheckResult result = Checked(graph, {{"x", Floats({-1})}});
  EXPECT_THAT(result.Text(), Not(HasSubstr("\x1b")));
  EXPECT_THAT(result.Json(), HasSubstr(R"("node": "</script><b>\u001b[2J)"));
  EXPECT_THAT(result.Html("<b>"), Not(HasSubstr("<b>")));
}

// Each block of docs/debugging.md that runs a sample shows what the command prints.
TEST(Guide, ShowsWhatEachSampleGives) {
  const SharedBytes guide = ReadFile("docs/debugging.md");
  int samples = 0;
  for (const auto& entry : std::filesystem::directory_iterator("samples/debugging")) {
    Graph graph = ReadFgJson(ReadFile(entry.path()).view);
    InitializeParameters(graph, 0);
    const std::string block = absl::StrCat("$ flatgrad check ", entry.path().string(), "\n",
                                           Checked(graph, {}).Text(), "```");
    // The last digits vary with the instruction set.
    const auto rounded = [](absl::string_view text) {
      std::string kept;
      size_t digits = 0;
      for (const char letter : text) {
        digits = absl::ascii_isdigit(letter) ? digits + 1 : 0;
        if (digits <= 2) kept += letter;
      }
      return kept;
    };
    EXPECT_TRUE(absl::StrContains(rounded(guide.view), rounded(block))) << block;
    ++samples;
  }
  EXPECT_GT(samples, 0);
}

}  // namespace
}  // namespace flatgrad::testing
