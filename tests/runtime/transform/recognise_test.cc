// Each graph is written as an exporter would, and is its own oracle: the reference evaluator runs
// the pieces as they stand.
#include "runtime/transform/recognise/recognise.h"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numbers>

#include "backends/cpu/plans/executable.h"
#include "base/refusal.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace flatgrad::testing {
namespace {

using ::testing::Contains;
using ::testing::Not;

class Recognition : public ::testing::Test {
 protected:
  std::string Input(const std::string& name, Shape shape) {
    fed_[name] = RandomTensor({kFloat32, std::move(shape)}, fed_.size());
    return builder_.Input(name);
  }
  std::string Number(double value) {
    return builder_.Constant(absl::StrCat("number", numbers_++), Tensor::Scalar(kFloat32, value));
  }
  std::string Apply(absl::string_view op, GraphBuilder::Names inputs, Attrs attrs = {}) {
    return builder_.Apply(op, inputs, "", std::move(attrs));
  }
  std::string Reduce(absl::string_view op, const std::string& x, int64_t axis) {
    return Apply(op, {x}, {{"axes", Ints{axis}}, {"keep_dims", true}});
  }
  std::string Scores() {
    return Apply("matmul", {Input("q", {2, 3, 5, 8}), Input("k", {2, 3, 8, 7})});
  }
  std::string Attend(const std::string& scores, int64_t axis = -1) {
    return Apply("matmul",
                 {Apply("softmax", {scores}, {{"axis", axis}}), Input("v", {2, 3, 7, 4})});
  }
  // [5 queries, 7 keys]. Query 1 sees nothing.
  std::string Seen(int64_t first_key = 0) {
    Ints seen(35);
    for (int64_t i = 0; i < 35; ++i)
      seen[i] = i / 7 != 1 && i % 7 >= first_key && i % 7 <= i / 7 + 1;
    return builder_.Constant(absl::StrCat("seen", numbers_++),
                             Tensor::FromInts({kBool, {5, 7}}, seen));
  }
  std::string Cut(const std::string& x, int64_t start, int64_t end, int64_t step) {
    return Apply("slice", {x}, {{"starts", start}, {"ends", end}, {"axes", -1}, {"steps", step}});
  }
  std::string Rotated(const std::string& x, const std::string& turned) {
    return Apply("add", {Apply("multiply", {x, Input("cos", {5, 38})}),
                         Apply("multiply", {Input("sin", {5, 38}), turned})});
  }
  std::string Normalized(const std::string& x, int64_t axis) {
    const std::string d = Apply("subtract", {x, Reduce("reduce_mean", x, axis)});
    const std::string variance = Reduce("reduce_mean", Apply("pow", {d, Number(2)}), axis);
    return Apply("divide", {d, Apply("sqrt", {Apply("add", {variance, Number(0.01)})})});
  }
  std::string Gelu(const std::string& x, double divisor) {
    const std::string erf = Apply("erf", {Apply("divide", {x, Number(divisor)})});
    return Apply("multiply", {Apply("multiply", {x, Apply("add", {erf, Number(1)})}), Number(0.5)});
  }

  // Holds results and gradients against the pieces', and returns the ops and kernels that ran.
  std::vector<std::string> Run(GraphBuilder::Names outputs, bool gradients = true) {
    for (const absl::string_view output : outputs) builder_.Output(output);
    const Graph pieces = Built(std::move(builder_));
    Graph fused = pieces;
    runtime::Recognise(fused, {});
    std::vector<std::string> names = Compare(pieces, fused);
    if (gradients) {
      NamedTensors same = fed_;
      const Graph expected = GradientGraph(pieces, same);
      names = Compare(expected, GradientGraph(fused, fed_));
    }
    return names;
  }

  std::vector<std::string> Compare(const Graph& pieces, const Graph& fused) {
    const std::vector<Tensor> want =
        OrRefuse(runtime::EvaluateReference(pieces, fed_, pieces.outputs));
    const std::vector<Tensor> got = RunPlan(fused, fed_);
    for (size_t index = 0; index < want.size(); ++index) {
      EXPECT_TRUE(Close(got[index], want[index], tolerance_)) << "output " << index;
    }
    const auto session =
        OrRefuse(runtime::Session::Create(std::make_shared<Graph>(fused), fused.outputs));
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs()) inputs.push_back(fed_.at(fused.NameOf(leaf->value)));
    std::vector<std::string> names;
    names.reserve(fused.nodes.size());
    for (const Node& node : fused.nodes) names.push_back(node.op);
    for (const Graph& function : fused.functions) {
      for (const Node& node : function.nodes) names.push_back(node.op);
    }
    for (const auto plan = OrRefuse(session->PlanFor(inputs));
         const auto& step : OnCpu(*plan).steps) {
      if (step.primitive != nullptr)
        names.push_back(absl::StrCat("kernel ", step.primitive->name()));
    }
    return names;
  }

  GraphBuilder builder_;
  NamedTensors fed_;
  int numbers_ = 0;
  double tolerance_ = 2e-5;
};

TEST_F(Recognition, FindsAttentionWithScaledScoresAndAMask) {
  const std::string mask = Apply("multiply", {Input("mask", {2, 1, 1, 7}), Number(3)});
  const std::string y = Attend(Apply("add", {mask, Apply("divide", {Scores(), Number(2.8)})}));
  EXPECT_THAT(Run({y}), Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionAsPyTorchExportsIt) {
  const std::string root = Apply("sqrt", {Number(0.3)});
  const std::string p =
      Apply("softmax", {Apply("matmul", {Apply("multiply", {Input("q", {3, 5, 8}), root}),
                                         Apply("multiply", {root, Input("k", {3, 8, 7})})})});
  const std::string guarded = Apply("where", {Apply("isnan", {p}), Number(0), p});
  EXPECT_THAT(Run({Apply("matmul", {Apply("identity", {guarded}), Input("v", {7, 4})})}),
              Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionWithTransposedKeys) {
  const std::string scores =
      Apply("matmul", {Input("q", {2, 3, 5, 8}), Input("k", {7, 8})}, {{"transpose_b", true}});
  EXPECT_THAT(Run({Attend(scores)}), Contains("kernel attention_bp"));
}

TEST_F(Recognition, AQueryThatSeesNothingStaysNan) {
  const std::string mask =
      builder_.Constant("mask", Tensor::FromDoubles({kFloat32, {5, 1}}, {0, -HUGE_VAL, 0, 1, 0}));
  EXPECT_THAT(Run({Attend(Apply("add", {Scores(), mask}))}, /*gradients=*/false),
              Contains("kernel attention"));
}

TEST_F(Recognition, FindsAttentionThatIsFilledBeforeItIsScaled) {
  const std::string filled =
      Apply("where", {Apply("boolean_not", {Seen()}), Number(-1e4), Scores()});
  EXPECT_THAT(Run({Attend(Apply("divide", {filled, Number(3)}))}), Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionThatIsFilledAndThenShifted) {
  const std::string filled = Apply("where", {Seen(), Scores(), Number(-0.5)});
  EXPECT_THAT(Run({Attend(Apply("add", {filled, Input("bias", {3, 1, 7})}))}),
              Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionOfFewQueriesThatIsFilledAndThenShifted) {
  const std::string scores =
      Apply("matmul", {Input("q", {2, 8}), Input("k", {7, 8})}, {{"transpose_b", true}});
  const std::string seen = Apply("slice", {Seen()}, {{"starts", 1}, {"ends", 3}});
  const std::string filled = Apply("where", {seen, scores, Number(-0.5)});
  EXPECT_THAT(Run({Attend(Apply("add", {filled, Input("bias", {7})}))}),
              Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionWithABiasAndSeveralFills) {
  std::string scores = Apply("subtract", {Scores(), Input("bias", {3, 5, 7})});
  scores = Apply("where", {Seen(), Apply("multiply", {Number(0.5), scores}), Number(-1)});
  scores =
      Apply("where", {Seen(1), Apply("where", {Seen(), scores, Number(-1)}), Input("fill", {7})});
  EXPECT_THAT(Run({Attend(scores)}), Contains("kernel attention_bp"));
}

TEST_F(Recognition, AQueryThatIsFilledWithInfinityStaysNan) {
  EXPECT_THAT(
      Run({Attend(Apply("where", {Seen(), Scores(), Number(-HUGE_VAL)}))}, /*gradients=*/false),
      Contains("kernel attention"));
}

TEST_F(Recognition, FindsAttentionWhoseWeightsAreFilledToo) {
  const std::string hidden = Apply("boolean_not", {Seen()});
  const std::string p =
      Apply("softmax",
            {Apply("where", {hidden, Number(std::numeric_limits<float>::lowest()), Scores()})});
  EXPECT_THAT(Run({Apply("matmul", {Apply("where", {hidden, Number(0), p}), Input("v", {7, 4})})}),
              Contains("kernel attention_bp"));
}

TEST_F(Recognition, WeightsThatAreFilledElsewhereRunAsWritten) {
  const std::string p = Apply("softmax", {Apply("where", {Seen(), Scores(), Number(-1e4)})});
  EXPECT_THAT(Run({Apply("matmul", {Apply("where", {Seen(1), p, Number(0)}), Input("v", {7, 4})})}),
              Not(Contains("kernel attention")));
}

TEST_F(Recognition, FindsAttentionWhoseHeadsAreSplitOnlyForTheMask) {
  const std::string flat =
      Apply("add", {Apply("matmul", {Input("q", {6, 5, 8}), Input("k", {6, 8, 7})}),
                    Input("slopes", {6, 1, 7})});
  const std::string masked = Apply("add", {Apply("reshape", {flat}, {{"shape", Ints{2, 3, 5, 7}}}),
                                           Input("mask", {2, 1, 5, 7})});
  const std::string p = Apply("softmax", {Apply("reshape", {masked}, {{"shape", Ints{6, 5, 7}}})});
  EXPECT_THAT(Run({Apply("matmul", {p, Input("v", {6, 7, 4})})}), Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionThatIsWrittenInEinsums) {
  const std::string scores = Apply("einsum", {Input("k", {2, 7, 3, 8}), Input("q", {2, 5, 3, 8})},
                                   {{"equation", "aecd,abcd->acbe"}});
  EXPECT_THAT(Run({Apply("einsum", {Apply("softmax", {scores}), Input("v", {2, 7, 3, 4})},
                         {{"equation", "...hij, ...jhd -> ...ihd"}})}),
              Contains("kernel attention_bp"));
}

TEST_F(Recognition, FindsAttentionOnHalves) {
  const auto narrow = [&](const std::string& x) {
    return Apply("cast", {x}, {{"dtype", kFloat16}});
  };
  const std::string scores =
      Apply("matmul", {narrow(Input("q", {5, 8})), narrow(Input("k", {8, 7}))});
  const std::string p = Apply("softmax", {Apply("cast", {scores}, {{"dtype", kFloat32}})});
  tolerance_ = 2e-2;
  EXPECT_THAT(Run({Apply("matmul", {narrow(p), narrow(Input("v", {7, 4}))})}, /*gradients=*/false),
              Contains("kernel attention"));
}

TEST_F(Recognition, WeightsThatAreRoundedOnPurposeRunAsWritten) {
  const std::string rounded = Apply("cast", {Apply("softmax", {Scores()})}, {{"dtype", kFloat16}});
  tolerance_ = 2e-2;
  EXPECT_THAT(
      Run({Apply("matmul", {Apply("cast", {rounded}, {{"dtype", kFloat32}}), Input("v", {7, 4})})},
          /*gradients=*/false),
      Not(Contains("kernel attention")));
}

TEST_F(Recognition, FindsARotationOfHalves) {
  const std::string x =
      Apply("transpose", {Input("x", {5, 3, 38})}, {{"permutation", Ints{1, 0, 2}}});
  builder_.AddNode("split", {Apply("cast", {x}, {{"dtype", kFloat32}})}, {"a", "b"},
                   {{"axis", -1}});
  EXPECT_THAT(Run({Rotated(x, Apply("concat", {Apply("neg", {"b"}), "a"}, {{"axis", -1}}))}),
              Contains("kernel mix_pairs"));
}

TEST_F(Recognition, FindsARotationOfNeighbours) {
  const std::string x = Input("x", {3, 5, 38});
  const std::string pairs =
      Apply("stack", {Apply("neg", {Cut(x, 1, 38, 2)}), Cut(x, 0, 38, 2)}, {{"axis", -1}});
  EXPECT_THAT(Run({Rotated(x, Apply("reshape", {pairs}, {{"shape", Ints{3, 5, 38}}}))}),
              Contains("kernel mix_pairs"));
}

TEST_F(Recognition, OtherCutsAreNoRotation) {
  const std::string x = Input("x", {3, 5, 38});
  const std::string turned =
      Apply("concat", {Apply("neg", {Cut(x, 0, 19, 1)}), Cut(x, 19, 38, 1)}, {{"axis", -1}});
  EXPECT_THAT(Run({Rotated(x, turned)}), Not(Contains("kernel mix_pairs")));
}

// The body of a loop, which is handed its norm's epsilon by the function around the loop.
class RecognitionInBodies : public Recognition {
 protected:
  void SetUp() override {
    const std::string x = builder_.Input("x");
    const std::string mean = Reduce("reduce_mean", Apply("multiply", {x, x}), -1);
    const std::string root = Apply("sqrt", {Apply("add", {mean, builder_.Input("epsilon")})});
    builder_.Output(Apply("divide", {x, root}));
    Graph body = Built(std::exchange(builder_, GraphBuilder("layers")));
    body.name = "body";
    builder_.AddNode("while",
                     {builder_.Constant("n", Tensor::Scalar(kInt64, 2)), builder_.Input("x"),
                      builder_.Input("epsilon")},
                     {"y"}, {{"body", "body"}, {"captured", 1}});
    builder_.Output("y");
    Graph layers = Built(std::exchange(builder_, GraphBuilder()));
    builder_.AddFunction(std::move(body));
    builder_.AddFunction(std::move(layers));
  }
};

TEST_F(RecognitionInBodies, FindsANormWhoseNumbersAreThoseOfEveryCall) {
  const std::string y = Apply("layers", {Input("x", {3, 19}), Number(0.1)});
  EXPECT_THAT(Run({Apply("layers", {y, Number(0.1)})}), Contains("fused norm"));
}

TEST_F(RecognitionInBodies, ANumberThatDiffersFromCallToCallIsNotTakenAsKnown) {
  const std::string y = Apply("layers", {Input("x", {3, 19}), Number(0.1)});
  EXPECT_THAT(Run({Apply("layers", {y, Number(2)})}), Not(Contains("fused norm")));
}

TEST_F(Recognition, ATrainedTemperatureGetsItsGradient) {
  EXPECT_THAT(Run({Attend(Apply("multiply", {Scores(), Input("temperature", {})}))}),
              Not(Contains("kernel attention")));
}

TEST_F(Recognition, AStoredTemperatureGetsItsGradientWhenAsked) {
  builder_.Output(Attend(Apply("divide", {Scores(), Number(1.5)})));
  Graph pieces = Built(std::move(builder_));
  Graph fused = pieces;
  const ValueId temperature = pieces.Find("number0");
  runtime::Recognise(fused, {}, {temperature});
  for (Graph* graph : {&pieces, &fused}) {
    graph->outputs =
        runtime::AppendGradients(*graph, runtime::SeedsFor(graph->outputs), {temperature});
  }
  EXPECT_THAT(Compare(pieces, fused), Not(Contains("kernel attention")));
}

TEST_F(Recognition, ASoftmaxOverQueriesIsNoAttention) {
  EXPECT_THAT(Run({Attend(Scores(), /*axis=*/2)}), Not(Contains("kernel attention")));
}

TEST_F(Recognition, AValueThatIsAskedForStaysWhole) {
  const std::string scores = Scores();
  EXPECT_THAT(Run({Attend(scores), scores}), Not(Contains("fused attention")));
}

TEST_F(Recognition, FindsLayerNormWithItsScaleAndBias) {
  const std::string scaled =
      Apply("multiply", {Normalized(Input("x", {3, 2, 19}), -1), Input("scale", {19})});
  EXPECT_THAT(Run({Apply("add", {Input("bias", {19}), scaled})}), Contains("kernel row_norm_bp"));
}

TEST_F(Recognition, AScaleForEachRowIsAppliedAfterTheNorm) {
  const std::string scaled =
      Apply("multiply", {Normalized(Input("x", {3, 19}), 1), Input("scale", {2, 3, 1})});
  EXPECT_THAT(Run({Apply("add", {scaled, Input("bias", {19})})}), Contains("kernel row_norm_bp"));
}

TEST_F(Recognition, ANormOverAnotherAxisRunsAsWritten) {
  EXPECT_THAT(Run({Normalized(Input("x", {5, 5}), 0)}), Not(Contains("kernel row_norm")));
}

TEST_F(Recognition, FindsRmsNorm) {
  const std::string x = Input("x", {3, 19});
  const std::string mean = Reduce("reduce_mean", Apply("multiply", {x, x}), -1);
  const std::string root = Apply("sqrt", {Apply("add", {mean, Number(0.1)})});
  const std::string y = Apply("multiply", {x, Apply("divide", {Number(1), root})});
  EXPECT_THAT(Run({Apply("multiply", {Input("scale", {19}), y})}), Contains("kernel row_norm_bp"));
}

TEST_F(Recognition, FindsSoftmax) {
  const std::string x = Input("x", {3, 19});
  const std::string e = Apply("exp", {Apply("subtract", {x, Reduce("reduce_max", x, 1)})});
  EXPECT_THAT(Run({Apply("divide", {e, Reduce("reduce_sum", e, 1)})}),
              Contains("kernel softmax_bp"));
}

TEST_F(Recognition, FindsGelu) {
  EXPECT_THAT(Run({Gelu(Input("x", {3, 19}), std::numbers::sqrt2)}), Contains("fused gelu_bp"));
}

TEST_F(Recognition, AnotherConstantIsNoGelu) {
  EXPECT_THAT(Run({Gelu(Input("x", {3, 19}), 1.414)}), Not(Contains("fused gelu")));
}

TEST_F(Recognition, FindsTheTanhFormOfGelu) {
  const std::string x = Input("x", {3, 19});
  const std::string cubic = Apply("multiply", {Apply("pow", {x, Number(3)}), Number(0.044715)});
  const std::string curve = Apply(
      "tanh",
      {Apply("multiply", {Apply("add", {x, cubic}), Number(std::sqrt(2 / std::numbers::pi))})});
  EXPECT_THAT(Run({Apply("multiply",
                         {Apply("multiply", {x, Number(0.5)}), Apply("add", {curve, Number(1)})})}),
              Contains("fused gelu_bp"));
}

}  // namespace
}  // namespace flatgrad::testing
