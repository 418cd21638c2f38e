#include "backends/cuda/cuda.h"

#include <map>
#include <mutex>

#include "backends/cuda/plans/passes.h"
#include "graph/trimming.h"

namespace flatgrad::cuda {

// The build lists the files of lowering/ in lowerings.inc.
#define FLATGRAD_ENTRY(stem, name) void Add##name##Lowerings(Lowerings& lowerings);
#include "backends/cuda/lowerings.inc"
#undef FLATGRAD_ENTRY

GpuBackend::GpuBackend(const Settings& settings) : settings_(settings) {
#define FLATGRAD_ENTRY(stem, name) \
  if constexpr (Keeps("ops/primitives/" #stem ".h")) Add##name##Lowerings(lowerings_);
#include "backends/cuda/lowerings.inc"
#undef FLATGRAD_ENTRY
}

bool GpuBackend::Supports(const ops::Primitive& primitive, DType dtype) const {
  return lowerings_.Find(primitive, dtype) != nullptr;
}

Ids GpuBackend::Rewrite(std::shared_ptr<const ops::Primitive> primitive, Ids inputs,
                        runtime::ProgramBuilder& builder) const {
  const Lowerings::Rule& rule = *lowerings_.Find(*primitive, builder.TypeOf(inputs[0]).dtype);
  if (rule.rewrite) return rule.rewrite(*primitive, std::move(inputs), {builder, settings_});
  return builder.Add(std::move(primitive), builder.Dense(std::move(inputs)));
}

std::unique_ptr<runtime::Executable> GpuBackend::Compile(const ops::Program& program,
                                                         absl::Span<const Id> outputs,
                                                         const runtime::KnownValues& known,
                                                         runtime::Aim aim) const {
  auto plan = std::make_unique<GpuExecutable>();
  plan->settings = settings_;
  Lower(program, outputs, known, lowerings_, aim, *plan);
  Schedule(*plan, aim);
  PlaceBuffers(*plan, aim);
  AssignStreams(*plan);
  Load(*plan);
  return plan;
}

}  // namespace flatgrad::cuda

const flatgrad::runtime::Backend& flatgrad::runtime::CudaBackend(std::optional<int> index,
                                                                 Precision precision) {
  static auto& mutex = *new std::mutex;
  static auto& backends = *new std::map<std::pair<int, Precision>, cuda::GpuBackend>;
  const cuda::Gpu& gpu = cuda::Gpu::Open(index);
  const std::lock_guard lock(mutex);
  return backends.try_emplace({gpu.index(), precision}, cuda::Settings{&gpu, precision})
      .first->second;
}

void flatgrad::runtime::AddCudaFolder(std::string folder) {
  cuda::AddLibraryFolder(std::move(folder));
}
