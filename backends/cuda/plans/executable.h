// Everything that is settled for a GPU before the first run: kernels, their order, their streams,
// and where each tensor lies. Internal.
#pragma once

#include <memory>
#include <vector>

#include "backends/cuda/code/launch_code.h"
#include "backends/cuda/code/settings.h"
#include "backends/cuda/code/steps.h"

namespace flatgrad::cuda {

// One call of a library, one step on the host, or one kernel of pieces.
struct Launch {
  // Sequences that run side by side. In each, steps follow one another in one block.
  std::vector<std::vector<int>> steps;
  CUfunction kernel = nullptr;
  KernelCall call;

  std::vector<int> after;  // The launches that must have ended.
  int stream = 0;
  std::vector<int> waits;  // Those of them that its stream does not imply.
  bool is_awaited = false;
};

// Launches that run as one graph, and the step on the host that follows them, if there is one.
struct Segment {
  int begin;
  int end;
  std::optional<int> host_launch;
};

struct GpuExecutable final : runtime::Executable {
  std::unique_ptr<runtime::Execution> NewExecution() const override;
  runtime::Profile Measure(const ops::Buffers& given, double seconds) const override;

  const Step& FirstStep(const Launch& launch) const { return list.steps[launch.steps[0][0]]; }
  void ForEachStep(const Launch& launch, const auto& visit) const {
    for (const std::vector<int>& sequence : launch.steps) {
      for (const int step : sequence) visit(step);
    }
  }

  Settings settings;
  StepList list;
  std::vector<Tensor> constants;
  std::vector<Launch> launches;  // In an order in which one stream can run them.
  std::vector<Segment> segments;
};

}  // namespace flatgrad::cuda
