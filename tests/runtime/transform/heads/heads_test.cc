#include <cmath>

#include "graph/signature.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/heads/attach_loss.h"
#include "runtime/transform/heads/new_head.h"
#include "runtime/transform/values/value_names.h"
#include "tests/runtime/train/network.h"

namespace flatgrad::runtime {
namespace {

Tensor Floats(Shape shape, const std::vector<double>& values) {
  return Tensor::FromDoubles({kFloat64, std::move(shape)}, values);
}

Tensor Numbers(Shape shape, const Ints& values) {
  return Tensor::FromInts({kInt32, std::move(shape)}, values);
}

Tensor ValueOf(const Graph& graph, ValueId value, const NamedTensors& arrays) {
  BoundRequest bound(RequestValues(graph, {value}), arrays);
  bound.Run();
  return bound.Results().begin()->second;
}

// The loss of a model that is only its last activation.
double LossOf(const char* kind, const char* op, const Tensor& x, const Tensor& labels,
              const Attrs& attrs = {}) {
  GraphBuilder builder;
  builder.Output(builder.Apply(op, {builder.Input("x")}, "y", attrs));
  Graph graph = ValueOrFail(std::move(builder).Build());
  const NamedTensors arrays = {{"x", x}, {"labels", labels}};
  const ValueId loss = AttachLoss(graph, {kind, graph.outputs[0]}, arrays, SessionEvaluator());
  return ValueOf(graph, loss, arrays).DoubleAt(0);
}

const double kLog3 = std::log(3);
const double kTwoRows = (std::log(4) + std::log(2)) / 2;  // Of the probabilities 1/4 and 1/2.

TEST(AttachLoss, AddsNoSecondSoftmax) {
  for (const char* op : {"identity", "softmax", "log_softmax"}) {
    const Tensor x = Floats({2, 2}, {0, kLog3, 5, 5});
    EXPECT_NEAR(LossOf(kCrossEntropy, op, x, Numbers({2}, {0, 1})), kTwoRows, 1e-12) << op;
    EXPECT_NEAR(LossOf(kCrossEntropy, op, Floats({1, 2}, {0, 900}), Numbers({1}, {0})), 900, 1e-9);
  }
}

TEST(AttachLoss, RecognisesProbabilitiesWhateverMadeThem) {
  const Tensor x = Floats({2, 2}, {1, 3, 5, 5});
  EXPECT_NEAR(LossOf(kCrossEntropy, "normalize_rows", x, Numbers({2}, {0, 1}), {{"norm", "L1"}}),
              kTwoRows, 1e-12);
  // Scores that are merely positive are still logits.
  EXPECT_NEAR(LossOf(kCrossEntropy, "relu", Floats({2, 2}, {0, kLog3, 5, 5}), Numbers({2}, {0, 1})),
              kTwoRows, 1e-12);
}

TEST(ChooseOneOutput, PassesOverALabelButNotOverOtherScores) {
  GraphBuilder builder;
  builder.Input("x", kFloat32, Shape{kAnySize, 3});
  builder.Output(builder.Apply("argmax", {"x"}, "label"));
  builder.Output(builder.Apply("softmax", {"x"}, "scores"));
  Graph graph = ValueOrFail(std::move(builder).Build());
  EXPECT_EQ(graph.NameOf(ChooseOneOutput(graph, "", SessionEvaluator())), "scores");
  graph.outputs.push_back(graph.Find("x"));
  ExpectRefusal(Guarded([&] { ChooseOneOutput(graph, "", SessionEvaluator()); }),
                {"3 outputs", "--to"});
}

TEST(AttachLoss, TakesClassNumbersAndProbabilitiesInTheirUsualShapes) {
  const auto loss = [](const Shape& shape, const std::vector<double>& x, const Tensor& labels) {
    return LossOf(kCrossEntropy, "identity", Floats(shape, x), labels);
  };
  const std::vector<double> x = {0, kLog3, 5, 5};
  EXPECT_NEAR(loss({2, 2}, x, Numbers({2, 1}, {0, 1})), kTwoRows, 1e-12);
  EXPECT_NEAR(loss({2, 2}, x, Floats({2}, {0, 1})), kTwoRows, 1e-12);
  EXPECT_NEAR(loss({2, 2}, x, Floats({2, 2}, {1, 0, 0.3, 0.7})), kTwoRows, 1e-12);
  EXPECT_NEAR(loss({2, 2, 1, 1}, x, Numbers({2}, {0, 1})), kTwoRows, 1e-12);
  EXPECT_NEAR(loss({2, 2, 1, 1}, x, Numbers({2, 2}, {1, 0, 0, 1})), kTwoRows, 1e-12);
  // Three tokens, of which one is ignored; and two pixels, with their classes on axis 1.
  EXPECT_NEAR(loss({1, 3, 2}, {0, kLog3, 5, 5, 1, 9}, Numbers({1, 3}, {0, 1, -100})), kTwoRows,
              1e-12);
  EXPECT_NEAR(loss({1, 2, 1, 2}, {0, 5, kLog3, 5}, Numbers({1, 1, 2}, {0, 1})), kTwoRows, 1e-12);
}

TEST(AttachLoss, TakesTheClassAxisFromTheSoftmax) {
  EXPECT_NEAR(LossOf(kCrossEntropy, "softmax", Floats({1, 2, 2}, {0, 5, kLog3, 5}),
                     Numbers({1, 2}, {0, 1}), {{"axis", 1}}),
              kTwoRows, 1e-12);
  EXPECT_NEAR(LossOf(kCrossEntropy, "softmax", Floats({1, 2, 2}, {1, 1, 1, 1}), Numbers({1}, {3}),
                     {{"axis", 1}, {"through_last", true}}),
              std::log(4), 1e-12);
}

TEST(AttachLoss, GivesBinaryCrossEntropyAndSquaredError) {
  const Tensor x = Floats({2, 1}, {kLog3, 0});
  for (const char* op : {"identity", "sigmoid"}) {
    EXPECT_NEAR(LossOf(kBinaryCrossEntropy, op, x, Numbers({2}, {0, 1})), kTwoRows, 1e-12) << op;
  }
  EXPECT_NEAR(LossOf(kSquaredError, "sigmoid", x, Floats({2}, {0.25, 1.5})), 1.25 / 2, 1e-12);
}

TEST(AttachLoss, RefusesLabelsOfAnotherShape) {
  const auto status = [](const char* kind, const Shape& x, const Shape& labels) {
    return Guarded([&] {
             return LossOf(kind, "identity", Tensor::Zeros({kFloat32, x}),
                           Tensor::Zeros({kInt64, labels}));
           })
        .status();
  };
  ExpectRefusal(status(kCrossEntropy, {4, 3}, {4, 2}), {"\"y\"", "[-1,3]", "int64[4,2]"});
  ExpectRefusal(status(kCrossEntropy, {4, 1}, {4}), {"binary-cross-entropy"});
  ExpectRefusal(status(kSquaredError, {4, 3}, {4}), {"the shape [-1,3]"});
}

TEST(AttachLoss, TrainsAFixedBatchOnOneHotLabelsAsOnClassNumbers) {
  const NamedTensors numbers = Network().Data(23);
  NamedTensors one_hot = numbers;
  Tensor& labels = one_hot["labels"] = Tensor::Zeros({kBool, {23, 3}});
  for (int i = 0; i < 23; ++i) labels.Set(3 * i + numbers.at("labels").IntAt(i), 1);
  Graph graph = Network{.batch = 20, .has_loss = false}.Build();
  AttachLoss(graph, {kCrossEntropy, graph.outputs[0]}, one_hot, SessionEvaluator());
  Training attached(graph, one_hot);
  Training stored(Network().Build(), numbers);
  ExpectNear(attached.WeightsAfter({.batch = 7}), stored.WeightsAfter({.batch = 7}), 1e-11);
  EXPECT_EQ(attached.Accuracy(), stored.Accuracy());
}

TEST(AttachLoss, FindsTheLogitsBehindTransposesAndInScikitLearnsForms) {
  const auto loss = [](const Tensor& x, const Tensor& labels,
                       const std::function<std::string(GraphBuilder&)>& model) {
    GraphBuilder builder;
    builder.Input("x");
    builder.Output(model(builder));
    Graph graph = ValueOrFail(std::move(builder).Build());
    const NamedTensors arrays = {{"x", x}, {"labels", labels}};
    const ValueId value =
        AttachLoss(graph, {kCrossEntropy, graph.outputs[0]}, arrays, SessionEvaluator());
    return ValueOf(graph, value, arrays).DoubleAt(0);
  };
  const auto between_transposes = [](GraphBuilder& b) {
    const Attrs swap = {{"permutation", Ints{0, 2, 1}}};
    return b.Apply("transpose", {b.Apply("softmax", {b.Apply("transpose", {"x"}, "", swap)})}, "",
                   swap);
  };
  EXPECT_NEAR(
      loss(Floats({1, 2, 2}, {0, 0, 900, 700}), Numbers({1, 2}, {0, 0}), between_transposes), 800,
      1e-9);
  const auto two_columns = [](GraphBuilder& b) {
    const auto p = b.Apply("sigmoid", {"x"});
    return b.Apply("concat", {b.Apply("subtract", {b.Constant("one", Floats({}, {1})), p}), p}, "",
                   {{"axis", 1}});
  };
  EXPECT_NEAR(loss(Floats({1, 1}, {900}), Numbers({1}, {0}), two_columns), 900, 1e-9);
}

TEST(AttachLoss, LooksLabelsUpAmongTheModelsOwnClassNumbers) {
  GraphBuilder builder;
  builder.Output(builder.Apply("softmax", {builder.Input("x")}, "y"));
  Graph graph = ValueOrFail(std::move(builder).Build());
  graph.EditSignature().ports.outputs["y"].class_numbers = {{-1, 1}};
  NamedTensors arrays = {{"x", Floats({2, 2}, {0, kLog3, 5, 5})},
                         {"labels", Numbers({2}, {-1, 1})}};
  const ValueId loss =
      AttachLoss(graph, {kCrossEntropy, graph.outputs[0]}, arrays, SessionEvaluator());
  EXPECT_NEAR(ValueOf(graph, loss, arrays).DoubleAt(0), kTwoRows, 1e-12);
  arrays["labels"] = Numbers({2}, {0, 1});
  ExpectRefusal(Guarded([&] { ValueOf(graph, loss, arrays); }), {"which are -1, 1."});
}

TEST(AttachLoss, LeavesTheLabelsFreeWhereTheOutputIs) {
  const auto labels_of = [](const char* kind, const NamedTensors& arrays) {
    GraphBuilder b;
    b.Input("x", kFloat32, Shape{kAnySize, kAnySize, 4});
    b.Output(b.Apply("matmul", {"x", b.Parameter("w", Random(kFloat32, {4, 3}, 1))}));
    Graph graph = ValueOrFail(std::move(b).Build());
    AttachLoss(graph, {kind, graph.outputs[0]}, arrays, SessionEvaluator());
    return *graph.FindLeaf(graph.Find("labels"))->shape;
  };
  EXPECT_THAT(labels_of(kCrossEntropy, {}), ElementsAre(-1, -1));
  EXPECT_THAT(labels_of(kSquaredError, {}), ElementsAre(-1, -1, 3));
  EXPECT_THAT(labels_of(kCrossEntropy, {{"x", Random(kFloat32, {2, 7, 4}, 2)},
                                        {"labels", Tensor::Zeros({kInt64, {2, 7, 1}})}}),
              ElementsAre(-1, -1, 1));
}

TEST(AttachLoss, AddsToAnEarlierAttachedLossButReplacesTheModelsOwn) {
  Graph graph = Network().Build();
  const ValueId first =
      AttachLoss(graph, {kSquaredError, graph.outputs[0], "soft", true}, {}, SessionEvaluator());
  const ValueId second =
      AttachLoss(graph, {kCrossEntropy, graph.outputs[0], "hard", true}, {}, SessionEvaluator());
  EXPECT_THAT(graph.losses, ElementsAre(first, second));
}

// Gives the model that `head` writes four classes in place of six.
absl::Status ReplaceAndRun(const Shape& x, const Shape& w, const Shape& new_w, const Shape& new_y,
                           const std::function<std::string(GraphBuilder&)>& head,
                           bool declares = false) {
  GraphBuilder builder;
  builder.Input("x", kFloat32, declares ? std::optional(x) : std::nullopt);
  builder.Parameter("w", Random(kFloat32, w, 1));
  builder.Constant("b", Random(kFloat32, {6}, 2));
  builder.Output(head(builder));
  Graph graph = ValueOrFail(std::move(builder).Build());
  return Guarded([&] {
    EXPECT_THAT(NamesOf(graph, ReplaceHead(graph, graph.outputs[0], 4, 0, SessionEvaluator())),
                ElementsAre("w", "b"));
    const NamedTensors weights = WeightsOf(graph);
    EXPECT_EQ(weights.at("w").shape(), new_w);
    EXPECT_THAT(weights.at("w").ToDoubles(), ::testing::Each(::testing::Ne(0)));
    EXPECT_THAT(weights.at("b").ToDoubles(), ElementsAre(0, 0, 0, 0));
    EXPECT_EQ(ValueOf(graph, graph.outputs[0], {{"x", Random(kFloat32, x, 3)}}).shape(), new_y);
    EXPECT_EQ(graph.signature().ports.outputs.at(graph.NameOf(graph.outputs[0])).class_count->value,
              4);
  });
}

TEST(ReplaceHead, FindsTheClassAxisOfSquareWeights) {
  OrRefuse(ReplaceAndRun({2, 6}, {6, 6}, {4, 6}, {2, 4}, [](GraphBuilder& b) {
    return b.Apply("softmax", {b.Apply("gemm", {"x", "w", "b"}, "", {{"transpose_b", true}})});
  }));
  OrRefuse(ReplaceAndRun({2, 6}, {6, 6}, {6, 4}, {2, 4}, [](GraphBuilder& b) {
    return b.Apply("add", {"b", b.Apply("mmul", {"x", "w"})});
  }));
  OrRefuse(ReplaceAndRun({2, 3, 6}, {6, 6}, {4, 6}, {2, 3, 4}, [](GraphBuilder& b) {
    return b.Apply("add", {b.Apply("matmul", {"x", b.Apply("transpose", {"w"})}), "b"});
  }));
}

TEST(ReplaceHead, ResizesAConvolutionAndTheReshapeAfterIt) {
  OrRefuse(ReplaceAndRun({6, 5, 2, 2}, {6, 5, 1, 1}, {4, 5, 1, 1}, {6, 4}, [](GraphBuilder& b) {
    const auto pooled = b.Apply("global_average_pool", {b.Apply("conv", {"x", "w", "b"})});
    return b.Apply("reshape", {pooled, b.Constant("to", Numbers({2}, {6, 6}))});
  }));
}

TEST(ReplaceHead, FindsTheLayerBeforeAResizeOrATemperature) {
  OrRefuse(
      ReplaceAndRun({1, 6, 2, 2}, {6, 6, 2, 2}, {6, 4, 2, 2}, {1, 4, 6, 6}, [](GraphBuilder& b) {
        const auto scores = b.Apply("conv_transpose", {"x", "w", "b"});
        return b.Apply("resize", {scores, "", "", b.Constant("to", Numbers({4}, {1, 6, 6, 6}))});
      }));
  OrRefuse(ReplaceAndRun({2, 3}, {3, 6}, {3, 4}, {2, 4}, [](GraphBuilder& b) {
    return b.Apply("divide", {b.Apply("gemm", {"x", "w", "b"}), b.Constant("t", Numbers({}, {2}))});
  }));
}

TEST(ReplaceHead, FindsTheClassesInASizeThatIsJoinedOrShared) {
  OrRefuse(ReplaceAndRun({2, 5, 6}, {6, 6}, {6, 4}, {2, 5, 4}, [](GraphBuilder& b) {
    const auto six = b.Constant("six", Numbers({1}, {6}));
    const auto rows = b.Apply("concat", {b.Constant("any", Numbers({1}, {-1})), six});
    const auto back = b.Apply("concat", {b.Apply("shape_of", {"x"}, "", {{"end", 2}}), six});
    const auto product = b.Apply("matmul", {b.Apply("reshape", {"x", rows}), "w"});
    return b.Apply("add", {b.Apply("reshape", {product, back}), "b"});
  }));
}

TEST(ReplaceHead, TellsTheClassesFromAnAxisOfTheSameSize) {
  const auto head = [](GraphBuilder& b) {
    return b.Apply("reshape",
                   {b.Apply("conv", {"x", "w", "b"}), b.Constant("to", Numbers({3}, {1, 6, 6}))});
  };
  OrRefuse(ReplaceAndRun({1, 5, 2, 3}, {6, 5, 1, 1}, {4, 5, 1, 1}, {1, 4, 6}, head, true));
}

TEST(ReplaceHead, FindsWeightsThatAreReshapedOnTheirWay) {
  OrRefuse(ReplaceAndRun({2, 6}, {2, 3, 6}, {2, 3, 4}, {2, 4}, [](GraphBuilder& b) {
    return b.Apply("gemm",
                   {"x", b.Apply("reshape", {"w", b.Constant("to", Numbers({2}, {6, 6}))}), "b"});
  }));
}

TEST(ReplaceHead, RefusesSharedWeightsAndOtherEndings) {
  const auto tied = [](GraphBuilder& b) {
    return b.Apply("gemm", {b.Apply("matmul", {"x", "w"}), "w", "b"});
  };
  const auto scaled = [](GraphBuilder& b) { return b.Apply("multiply", {"x", "w"}, "y"); };
  ExpectRefusal(ReplaceAndRun({}, {6, 6}, {}, {}, tied), {"shares \"w\""});
  ExpectRefusal(ReplaceAndRun({}, {6, 6}, {}, {}, scaled), {"node \"y\" (multiply)"});
}

TEST(ReplaceHead, RefusesAClassifierOfAScalar) {
  GraphBuilder builder;
  builder.Input("x", kFloat32, Shape{});
  builder.Parameter("w", Random(kFloat32, {1}, 1));
  Graph graph = ValueOrFail(std::move(builder).Build());
  const ValueId scores = graph.Intern("scores");
  graph.nodes.push_back({"n",
                         "linear_classifier",
                         {graph.Find("x"), graph.Find("w")},
                         {graph.Intern("label"), scores},
                         {{"labels", Ints{0, 1}}}});
  ExpectRefusal(Guarded([&] { ReplaceHead(graph, scores, 3, 0, SessionEvaluator()); }),
                {"known number of features"});
}

TEST(ChooseTrainable, MatchesTheNamesThatAnExporterReplaced) {
  Graph graph = Network().Build();
  graph.EditSignature().tensors.by_name["w1"].blocks = {{"body.weight"}};
  EXPECT_THAT(NamesOf(graph, ChooseTrainable(graph, {}, {"body.*"})),
              ElementsAre("b1", "w2", "b2"));
}

TEST(ChooseTrainable, TakesWhatMatchesAndIsNotFrozen) {
  const Graph graph = Network().Build();
  EXPECT_THAT(NamesOf(graph, ChooseTrainable(graph, {}, {"*1"})), ElementsAre("w2", "b2"));
  EXPECT_THAT(NamesOf(graph, ChooseTrainable(graph, {"w?", "b2"}, {"w1"})),
              ElementsAre("w2", "b2"));
  ExpectRefusal(Guarded([&] { ChooseTrainable(graph, {}, {"fc.*"}); }), {"no parameter", "fc.*"});
}

}  // namespace
}  // namespace flatgrad::runtime
