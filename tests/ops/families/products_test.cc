// What the ops' samples are too small or too plain to reach: fused kernels and packed constants
// inside plans, and the copies that plans must not make.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "flatgrad/graph/graph_builder.h"
#include "flatgrad/graph/refusal.h"
#include "flatgrad/runtime/autodiff/differentiate.h"
#include "flatgrad/runtime/compile/plan.h"
#include "flatgrad/runtime/execute/session.h"
#include "flatgrad/runtime/reference.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace flatgrad::runtime {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::Not;

class Products : public testing::Test {
 protected:
  Tensor Random(const Shape& shape, double bound = 1) {
    Tensor tensor = Tensor::Uninitialized({kFloat32, shape});
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor.Set(i, bound * (static_cast<double>(random_() % 2001) / 1000 - 1));
    }
    return tensor;
  }

  std::string Feed(const std::string& name, const Tensor& tensor) {
    fed_[name] = tensor;
    return builder_.Input(name);
  }

  // Holds the plan for `results`, and for the gradients of `wrt` given random upstreams, against
  // the definitions in float64. Returns the plan's kernels, with "" for a copy or other region.
  std::vector<std::string> Check(const std::vector<std::string>& results,
                                 const std::vector<std::string>& wrt = {}) {
    auto graph = std::make_shared<Graph>(OrRefuse(std::exchange(builder_, GraphBuilder()).Build()));
    std::vector<ValueId> outputs;
    for (const std::string& name : results) outputs.push_back(graph->Find(name));
    if (!wrt.empty()) AddGradients(*graph, wrt, outputs);
    const auto session = OrRefuse(Session::Create(graph, outputs));
    std::vector<Tensor> inputs;
    for (const Leaf* leaf : session->inputs())
      inputs.push_back(fed_.at(graph->NameOf(leaf->value)));
    std::vector<Tensor> found;
    OrRefuse(session->Run(inputs, found));
    const auto expected = OrRefuse(EvaluateReference(*graph, fed_, outputs, {.float64 = true}));
    for (size_t i = 0; i < outputs.size(); ++i) {
      SCOPED_TRACE(graph->NameOf(outputs[i]));
      ExpectClose(found[i], expected[i]);
    }
    fed_.clear();
    const std::shared_ptr<const Plan> plan = OrRefuse(session->PlanFor(inputs));
    std::vector<std::string> kernels;
    for (const Step& step : plan->steps)
      kernels.emplace_back(step.primitive != nullptr ? step.primitive->name : "");
    return kernels;
  }

  GraphBuilder builder_;

 private:
  void AddGradients(Graph& graph, const std::vector<std::string>& wrt,
                    std::vector<ValueId>& outputs) {
    const std::vector<Tensor> results = OrRefuse(EvaluateReference(graph, fed_, outputs));
    std::vector<Seed> seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Tensor upstream = Random(results[i].shape());
      seeds.push_back({outputs[i], graph.AppendLeaf(LeafKind::kInput, "upstream", upstream)});
      fed_[graph.NameOf(seeds.back().upstream)] = upstream;
    }
    std::vector<ValueId> values;
    for (const std::string& name : wrt) values.push_back(graph.Find(name));
    for (const ValueId gradient : AppendGradients(graph, seeds, values))
      outputs.push_back(gradient);
  }

  static void ExpectClose(const Tensor& found, const Tensor& expected) {
    ASSERT_EQ(found.shape(), expected.shape());
    double largest = 0;
    for (const double value : expected.ToDoubles()) largest = std::max(largest, std::abs(value));
    ASSERT_GT(largest, 0);
    for (int64_t i = 0; i < found.size(); ++i) {
      ASSERT_NEAR(found.DoubleAt(i), expected.DoubleAt(i), 1e-5 * largest) << "element " << i;
    }
  }

  std::mt19937 random_{11};
  NamedTensors fed_;
};

TEST_F(Products, AConstantMatrixIsPackedBeforeTheRun) {
  for (const bool transposed : {false, true}) {
    builder_.Constant("w", Random(transposed ? Shape{70, 450} : Shape{450, 70}));
    builder_.Apply("matmul", {Feed("x", Random({3, 20, 450})), "w"}, "y",
                   {{"transpose_b", transposed}});
    EXPECT_THAT(Check({"y"}), ElementsAre("packed_matmul"));
  }
}

TEST_F(Products, OneRowReadsAConstantMatrixWhereItLies) {
  builder_.Constant("w", Random({450, 70}));
  builder_.Apply("matmul", {Feed("x", Random({450})), "w"}, "y");
  EXPECT_THAT(Check({"y"}), ElementsAre("matmul"));
}

TEST_F(Products, ABatchedLayerWithTransposedWeightsIsThreeProductsAndNoCopy) {
  builder_.Apply("transpose", {Feed("w", Random({7, 9}))}, "flipped");
  builder_.Apply("matmul", {Feed("x", Random({4, 5, 9})), "flipped"}, "y");
  EXPECT_THAT(Check({"y"}, {"x", "w"}), ElementsAre("matmul", "matmul", "matmul"));
}

TEST_F(Products, EinsumMultipliesAChainWithoutAnOuterProduct) {
  builder_.Apply("einsum",
                 {Feed("a", Random({9, 8})), Feed("c", Random({7, 6})), Feed("b", Random({8, 7}))},
                 "y", {{"equation", "ij,kl,jk->il"}});
  EXPECT_THAT(Check({"y"}), ElementsAre("matmul", "matmul"));
}

TEST_F(Products, FusedLayersMatchTheirDefinitionAndIgnorePadding) {
  struct Kind {
    const char* op;
    int64_t gates;
    Attrs attrs;
  };
  for (Kind kind :
       {Kind{"rnn", 1}, {"gru", 3}, {"gru", 3, {{"linear_before_reset", 1}}}, {"lstm", 4}}) {
    SCOPED_TRACE(kind.op + kind.attrs.ToString());
    kind.attrs.Set("direction", "bidirectional");
    kind.attrs.Set("layout", 1);
    const int64_t width = kind.gates * 19;
    Tensor x = Random({3, 4, 5});
    x.Set(x.size() - 1, std::numeric_limits<double>::quiet_NaN());
    Feed("x", x);
    Feed("w", Random({2, width, 5}));
    Feed("r", Random({2, width, 19}, 0.3));
    Feed("b", Random({2, 2 * width}));
    Feed("lengths", Tensor::FromInts({kInt32, {3}}, {4, 0, 2}));
    Feed("h", Random({3, 2, 19}));
    std::vector<std::string> wrt = {"x", "w", "r", "b", "h"};
    std::vector<std::string> results = {"y", "y_h"};
    if (kind.gates == 4) {
      wrt.push_back(Feed("c", Random({3, 2, 19})));
      results.emplace_back("y_c");
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h", "c"}, {"y", "y_h", "y_c"},
                       kind.attrs);
    } else {
      builder_.AddNode(kind.op, {"x", "w", "r", "b", "lengths", "h"}, {"y", "y_h"}, kind.attrs);
    }
    const std::vector<std::string> kernels = Check(results, wrt);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence"), 2);
    EXPECT_EQ(std::ranges::count(kernels, "recurrence_bp"), 2);
  }
}

TEST_F(Products, ConstantRecurrentWeightsArePackedBeforeTheRun) {
  builder_.Constant("r", Random({1, 24, 6}));
  builder_.AddNode("lstm", {Feed("x", Random({4, 3, 5})), Feed("w", Random({1, 24, 5})), "r"},
                   {"", "y_h"});
  const std::vector<std::string> kernels = Check({"y_h"}, {"x", "w"});
  EXPECT_THAT(kernels, Contains("recurrence_bp"));
  EXPECT_THAT(kernels, Not(Contains("pack_gates")));
}

TEST_F(Products, AttentionOverTransposedHeadsMakesNoCopy) {
  const Attrs swap = {{"permutation", Ints{0, 2, 1, 3}}};
  for (const std::string name : {"q", "k", "v"}) {
    builder_.Apply("transpose", {Feed(name, Random({2, 9, 3, 5}))}, name + "_heads", swap);
  }
  builder_.Apply("transpose", {builder_.Apply("attention", {"q_heads", "k_heads", "v_heads"})}, "y",
                 swap);
  EXPECT_THAT(Check({"y"}, {"q", "k", "v"}), ElementsAre("attention", "attention_bp"));
}

TEST_F(Products, LongAttentionWithSharedKeysAndALearnedMaskMatchesItsDefinition) {
  builder_.Apply("attention",
                 {Feed("q", Random({2, 130, 4})), Feed("k", Random({270, 4})),
                  Feed("v", Random({1, 270, 3})), Feed("mask", Random({270}))},
                 "y");
  EXPECT_THAT(Check({"y"}, {"q", "k", "v", "mask"}), Each(Not("matmul")));
}

}  // namespace
}  // namespace flatgrad::runtime
