// What the tests of the GPU's back end share.
#pragma once

#include <gmock/gmock.h>

#include "backends/cuda/cuda.h"
#include "backends/cuda/plans/executable.h"
#include "runtime/execute/sessions/session.h"
#include "tests/support/checks.h"
#include "tests/support/gpu.h"

namespace flatgrad::testing {

class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    SkipIfMissing([&] { settings_.gpu = &cuda::Gpu::Open(0); });
  }

  std::string Input(const std::string& name, Shape shape, DType dtype = kFloat32, double low = -1,
                    double high = 1) {
    fed_[name] = RandomTensor({dtype, std::move(shape)}, fed_.size(), low, high);
    return builder_.Input(name);
  }
  std::string Apply(absl::string_view op, GraphBuilder::Names inputs, Attrs attrs = {}) {
    return builder_.Apply(op, inputs, "", std::move(attrs));
  }
  // Ends the graph that those two have added to.
  Graph Finish(GraphBuilder::Names outputs, bool gradient = false);

  // A session with the present settings. The next three use the latest.
  void Start(const Graph& graph, int64_t memory_limit = 0);
  std::vector<Tensor> InputsFrom(const NamedTensors& fed) const;
  std::vector<Tensor> Run(const NamedTensors& fed) const;
  const cuda::GpuExecutable& PlanFor(const NamedTensors& fed) const;

  // Holds a graph against the reference loops, and its replay against its first run. Its plan must
  // have no race, and keep its values in registers. Returns that plan.
  const cuda::GpuExecutable& Check(const Graph& graph, const NamedTensors& fed,
                                   double tolerance = 0);

  cuda::Settings settings_;
  GraphBuilder builder_;
  NamedTensors fed_;
  std::unique_ptr<cuda::GpuBackend> backend_;
  std::unique_ptr<runtime::Session> session_;
};

// How many steps have this text in their label.
int StepsWith(const cuda::GpuExecutable& plan, absl::string_view text);

}  // namespace flatgrad::testing
