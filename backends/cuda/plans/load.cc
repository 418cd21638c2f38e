// Puts a plan's code and constants on its GPU.
#include "backends/cuda/plans/passes.h"
#include "runtime/compile/transfers.h"

namespace flatgrad::cuda {

void Load(GpuExecutable& plan) {
  const Gpu& gpu = *plan.settings.gpu;
  std::vector<KernelSource> sources;
  std::vector<Launch*> kernels;
  for (Launch& launch : plan.launches) {
    if (plan.FirstStep(launch).piece() == nullptr) continue;
    std::vector<Sequence> sequences;
    for (const std::vector<int>& steps : launch.steps) {
      Sequence& pieces = sequences.emplace_back();
      for (const int step : steps) pieces.push_back(plan.list.steps[step].piece());
    }
    launch.call = WriteLaunch(sequences, sources.emplace_back());
    kernels.push_back(&launch);
  }
  const std::vector<CUfunction> functions = FindKernels(gpu, Preamble(plan.list.wide), sources);
  for (size_t index = 0; index < kernels.size(); ++index) kernels[index]->kernel = functions[index];
  for (Step& step : plan.list.steps) {
    if (Piece* piece = std::get_if<Piece>(&step.work))
      piece->needs = {};  // Most of a plan's bytes.
  }

  for (const Buffer& buffer : plan.list.buffers) {
    if (buffer.kind != Buffer::kConstant) continue;
    try {
      plan.constants[buffer.place] = runtime::Placed(plan.constants[buffer.place], gpu);
    } catch (const Refusal& refusal) {
      throw runtime::LineRefusal{buffer.origin, refusal.status};
    }
  }
}

}  // namespace flatgrad::cuda
