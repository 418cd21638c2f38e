// Checks that several folders of tests share: plans against the reference evaluator, and gradients
// against finite differences.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "backends/cpu/plans/executable.h"
#include "graph/graph_builder.h"
#include "runtime/compile/plan.h"

namespace flatgrad::testing {

// Uniform in [low, high]; whole numbers for an integer dtype.
Tensor RandomTensor(const TensorType& type, uint64_t key, double low = -2, double high = 2);

// What rounding in a dtype may cost over a few dozen operations; 0 for integers.
double ToleranceOf(DType dtype);

// The same type, and each element within tolerance * (its size + the typical size + 1e-3).
::testing::AssertionResult Close(const Tensor& got, const Tensor& want, double tolerance);

// Both throw a Refusal where the graph is refused.
Graph Built(GraphBuilder builder);
std::vector<Tensor> RunPlan(const Graph& graph, const NamedTensors& fed,
                            const runtime::Backend& backend = runtime::HostBackend());

inline const cpu::CpuExecutable& OnCpu(const runtime::Plan& plan) {
  return dynamic_cast<const cpu::CpuExecutable&>(*plan.executable);
}
std::vector<Tensor> RunReference(const Graph& graph, const NamedTensors& fed);

// Holds the outputs of the compiled plan against the reference evaluator's, and returns them.
std::vector<Tensor> ExpectPlanMatchesReference(const Graph& graph, const NamedTensors& fed,
                                               double tolerance);

// A graph whose outputs are the gradients of the float outputs of `graph` for its float inputs. Its
// upstreams are further inputs: random ones, or all ones, which are added to `fed`.
Graph GradientGraph(const Graph& graph, NamedTensors& fed, bool ones = false);

// For a float64 graph: holds each input's gradient against central differences in random
// directions.
void ExpectGradientsMatchDifferences(const Graph& graph, const NamedTensors& fed);

}  // namespace flatgrad::testing
