// For tests of single numbers that are far from 1.
#pragma once

#include <cmath>
#include <vector>

#include "runtime/transform/autodiff/differentiate.h"
#include "tests/support/checks.h"

namespace flatgrad::testing {

// The graph's only output for its input "x", summed and differentiated `order` times.
inline Tensor Derivative(Graph graph, const Tensor& x, int order) {
  for (; order > 0; --order) {
    graph.outputs =
        runtime::AppendGradients(graph, runtime::SeedsFor(graph.outputs), {graph.Find("x")});
  }
  return RunPlan(graph, {{"x", x}})[0];
}

// Each element is within a share of its own size, however small that is.
inline void ExpectEach(const Tensor& got, const std::vector<double>& want, double share = 1e-5) {
  ASSERT_EQ(got.size(), std::ssize(want));
  for (int64_t i = 0; i < got.size(); ++i) {
    EXPECT_NEAR(got.DoubleAt(i), want[i], share * std::fabs(want[i])) << "element " << i;
  }
}

}  // namespace flatgrad::testing
