#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include "ops/language/emit.h"
#include "ops/language/registry.h"
#include "tests/runtime/debug/checked.h"

namespace flatgrad::testing {
namespace {

// Calls `forward`, with `partner` as its own, between other nodes.
Graph Calling(const char* forward, const char* partner) {
  Graph graph = Written("a b: x = identity a; suspect = f x b; loss = sin suspect: loss");
  graph.functions = {Written(forward, "f"), Written(partner, "f_bp")};
  return graph;
}

NamedTensors Operands(Shape a, Shape b, double low = -2, double high = 2) {
  return {{"a", RandomTensor({kFloat32, std::move(a)}, 1, low, high)},
          {"b", RandomTensor({kFloat32, std::move(b)}, 2, low, high)}};
}

constexpr char kProduct[] = "x y: z = multiply x y: z";

TEST(Partners, NamesTheOperandAndThePattern) {
  struct Planted {
    const char* partner;
    int input;
    const char* pattern;
  };
  for (const auto& [partner, input, pattern] : std::initializer_list<Planted>{
           {"x y g: t dy = multiply_bp x y g; dx = neg t: dx dy", 0, "flipped_sign"},
           {"x y g: t dy = multiply_bp x y g; dx = mul t 1.01: dx dy", 0, "constant_factor"},
           {"x y g: t dy = multiply_bp x y g; dx = mul t 0: dx dy", 0, "all_zeros"},
           {"x y g: dx t = multiply_bp x y g; dy = sum_like x y: dx dy", 1, "ignored_upstream"},
           {"x y g: dx = mul g y; dy = mul g x: dx dy", 1, "missing_sum"},
           {"x y g: dx t = multiply_bp x y g; dy = mul t 0.2: dx dy", 1, "missing_sum"},
           {"x y g: t dy = multiply_bp x y g; dx = transpose t: dx dy", 0, "wrong_shape"},
           {"x y g: t dy = multiply_bp x y g; dx = mul t x: dx dy", 0, ""}}) {
    SCOPED_TRACE(partner);
    const Finding fault = OnlyFault(Calling(kProduct, partner), Operands({5, 7}, {7}));
    EXPECT_THAT(Listed({fault}), ElementsAre("wrong_gradient suspect"));
    EXPECT_EQ(fault.input, input);
    EXPECT_EQ(fault.pattern, pattern);
  }
}

TEST(Partners, RecognisesSwappedOperands) {
  const CheckResult result =
      Checked(Calling(kProduct, "x y g: dy dx = multiply_bp x y g: dx dy"), Operands({6}, {6}));
  ASSERT_EQ(result.faults.size(), 2);
  for (const Finding& fault : result.faults) EXPECT_EQ(fault.pattern, "swapped_operands");
}

TEST(Partners, FindsOneElementThatIsOnePercentOffAmongMany) {
  Graph graph = Calling(kProduct, "x y g: t dy = multiply_bp x y g; dx = mul t 1: dx dy");
  Tensor factors = Tensor::FromDoubles({kFloat32, {300, 200}}, std::vector<double>(60'000, 1));
  factors.Set(123 * 200 + 45, 1.01);
  graph.functions[1].leaves.back().data = factors;
  const Finding fault = OnlyFault(graph, Operands({300, 200}, {200}));
  EXPECT_EQ(fault.element, (Ints{123, 45}));
  EXPECT_EQ(fault.pattern, "one_element");
  EXPECT_NEAR(fault.got.value_or(0) / fault.expected.value_or(1), 1.01, 1e-6);
}

TEST(Partners, FindsASmallErrorAtAnyMagnitude) {
  for (const double size : {1e-15, 1e-4, 1e4, 1e15}) {
    const Graph graph =
        Calling("x y: l = log x; z = add l y: z", "x y g: t = div g x; dx = mul t 1.01: dx g");
    NamedTensors operands = Operands({9}, {9});
    operands["a"] = RandomTensor({kFloat32, {9}}, 1, size, 9 * size);
    EXPECT_EQ(OnlyFault(graph, operands).input, 0) << size;
  }
}

TEST(Partners, SeesPastKinksEvenInASum) {
  const Graph graph =
      Calling("x y: s = abs x; z = reduce_sum s: z",
              "x y g: s = sign x; t = mul g s; dx = mul t 1.01; dy = mul y 0: dx dy");
  EXPECT_EQ(OnlyFault(graph, {{"a", Floats({0, 1, 0, -2, 0})}, {"b", Floats({1})}}).input, 0);
}

TEST(Partners, FindsAFaultThatOnlyAnExactZeroShows) {
  const Graph graph = Calling(kProduct, "x y g: t dy = multiply_bp x y g; dx = where x t 0: dx dy");
  const Finding fault = OnlyFault(graph, {{"a", Floats({1, 0, 2})}, {"b", Floats({3, 4, 5})}});
  EXPECT_EQ(fault.element, Ints{1});
}

TEST(Partners, CountsKinksAndRaisesNoAlarmAtThem) {
  const Graph graph =
      Written("x: r = relu x; a = abs x; m = reduce_max x; f = floormod x 1: r a m f");
  const CheckResult result = Checked(graph, {{"x", Floats({0, 2, 2, 2, -0.5})}});
  EXPECT_THAT(result.faults, IsEmpty());
  EXPECT_EQ(result.verdicts.at_kink, 4);
}

TEST(Partners, TakesATieOfThreeForAKink) {
  // The median, which no one of three equal operands can move.
  Graph graph = Written("a b c: m = f a b c: m");
  const char* body = "a b c: l = minimum a b; h = maximum a b; t = minimum h c; m = maximum l t: m";
  graph.functions = {Written(body, "f"), Written(body, "plain"),
                     Written("a b c g: da db dc = plain_bp a b c g: da db dc", "f_bp")};
  const Tensor ones = Floats({1, 1});
  EXPECT_THAT(Checked(graph, {{"a", ones}, {"b", ones}, {"c", ones}}).faults, IsEmpty());
}

TEST(Partners, RaisesNoAlarmAtAwkwardValues) {
  struct Awkward {
    const char* graph;
    std::vector<double> x;
  };
  for (const auto& [text, x] : std::initializer_list<Awkward>{
           {"x: t = tanh x; s = sigmoid x; p = softmax x; l = log_softmax x: t s p l",
            {-90, 19, 40}},
           {"x: l = log x; r = sqrt x; s = sin x; q = reciprocal x: l r s q", {1e-15, 1, 1e15}},
           {"x: y = floormod 1e9 x: y", {0.3, 0.7}},
           {"x: y = add x 1e30; z = sub y 1e30: z", {1, 2}},
           {"x: s = stop_gradient x; y = mul x s: y", {1, 2}},
           {"x: g = cos x; d = tanh_bp x g; r = relu_bp x d: r", {0, 1, -1}}}) {
    EXPECT_THAT(Listed(Checked(Written(text), {{"x", Floats(x)}}).faults), IsEmpty()) << text;
  }
}

TEST(Partners, AllowsForRoundingInsideAFunction) {
  const Graph softplus = Calling("x y: e = exp x; s = add e 1; z = log s: z",
                                 "x y g: s = sigmoid x; dx = mul g s; dy = mul y 0: dx dy");
  for (const double x : {-60.0, -38.0, -33.0, -29.0, -24.0}) {
    EXPECT_THAT(Listed(Checked(softplus, Operands({6}, {1}, x - 2, x + 2)).faults), IsEmpty()) << x;
  }
}

TEST(Partners, RespectsAStopGradientInAFunctionButStillChecksItsPartner) {
  const char* body = "x y: s = stop_gradient y; z = mul x s: z";
  const NamedTensors operands = Operands({4}, {4});
  EXPECT_THAT(Checked(Calling(body, "x y g: dx = mul g y; dy = mul y 0: dx dy"), operands).faults,
              IsEmpty());
  EXPECT_EQ(OnlyFault(Calling(body, "x y g: dx = mul g x; dy = mul y 0: dx dy"), operands).input,
            0);
}

Graph WithCustomOp(ops::Op op) {
  Graph graph = Written("x: y = custom x; loss = sin y: loss");
  auto registry = std::make_shared<ops::OpRegistry>(&ops::BuiltinOps());
  op.name = "custom";
  op.inputs = {"x"};
  registry->Add(std::move(op));
  graph.custom_ops = registry;
  return graph;
}

TEST(Partners, ChecksACustomOpThatOnlyComputesInFloat32) {
  for (const ops::DTypes dtypes : {ops::Only(kFloat32), ops::kFloats}) {
    const auto with_factor = [&](double factor) {
      return WithCustomOp(
          {.dtypes = dtypes,
           .expand = [](ops::Expr x) { return Cast(Tanh(Cast(x, kFloat32)), x.dtype()); },
           .bp =
               [factor](const ops::Backward& b) {
                 return ops::Exprs{b.upstream() * (1 - Square(b.output())) * factor};
               }});
    };
    for (uint64_t key = 0; key < 4; ++key) {
      const NamedTensors inputs = {{"x", RandomTensor({kFloat32, {40, 9}}, key, -3, 3)}};
      const CheckResult right = Checked(with_factor(1), inputs);
      EXPECT_EQ(right.verdicts.right, 2) << right.Text();
      EXPECT_EQ(OnlyFault(with_factor(1.01), inputs).node, "y");
    }
  }
}

TEST(Engine, FindsAFastKernelThatDepartsFromTheDefinition) {
  const Graph graph = WithCustomOp(
      {.expand = [](ops::Expr x) { return x * 2; },
       .fast = [](ops::Expr x) { return x.dtype() == kFloat32 ? x * 2.1 : ops::Expr(); }});
  EXPECT_THAT(Listed({OnlyFault(graph, {{"x", Floats({1, 2})}})}),
              ElementsAre("engine_mismatch y"));
}

TEST(Engine, FindsAFaultThatOnlyTheWholePlanHas) {
  Graph graph = Written("a: x = transpose a; y = custom x; loss = sin y: loss");
  graph.custom_ops =
      WithCustomOp({.expand = [](ops::Expr x) { return x * (x.Transposed() ? 3 : 2); }}).custom_ops;
  EXPECT_THAT(Listed(Checked(graph, Operands({2, 3}, {})).faults),
              ElementsAre("engine_mismatch y"));
}

TEST(Check, GivesTheSameResultOnAnyNumberOfThreads) {
  const Graph graph = Calling(kProduct, "x y g: dy dx = multiply_bp x y g: dx dy");
  const auto on = [&](int threads) {
    const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
    return tbb::task_arena(threads).execute(
        [&] { return Checked(graph, Operands({99}, {99})).Html(); });
  };
  EXPECT_EQ(on(1), on(4));
}

}  // namespace
}  // namespace flatgrad::testing
