// A fixture that builds a graph, runs its plan and holds the results against the reference
// evaluator.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "base/refusal.h"
#include "graph/graph_builder.h"
#include "gtest/gtest.h"
#include "runtime/execute/sessions/session.h"
#include "runtime/transform/autodiff/differentiate.h"
#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace flatgrad::runtime {

class PlanCheck : public ::testing::Test {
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
    product_flops_ = 0;
    for (const cpu::Step& step : testing::OnCpu(*plan).steps) {
      kernels.emplace_back(step.primitive != nullptr ? step.primitive->name() : "");
      if (kernels.back().ends_with("matmul")) product_flops_ += step.flops;
    }
    return kernels;
  }

  GraphBuilder builder_;
  double product_flops_ = 0;  // Of the plan that was last checked.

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

}  // namespace flatgrad::runtime
