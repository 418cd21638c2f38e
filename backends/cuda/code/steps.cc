#include "backends/cuda/code/steps.h"

#include "base/joined.h"

namespace flatgrad::cuda {

void StepList::Add(decltype(Step::work) work, std::string label, double flops, double serial_ns) {
  // An H100's, which only decide what runs side by side.
  constexpr double kMemoryLatencyNs = 600;
  constexpr double kBytesPerNs = 2500;
  Step& step = steps.emplace_back(Step{std::move(work), std::move(label), nodes, flops});
  std::vector<int> touched;
  for (const Touch& touch : step.touches()) touched.push_back(touch.place.buffer);
  SortDistinct(touched);
  for (const int buffer : touched) step.bytes += buffers[buffer].bytes;
  step.cost_ns =
      kMemoryLatencyNs + std::max(serial_ns, static_cast<double>(step.bytes) / kBytesPerNs);
}

}  // namespace flatgrad::cuda
