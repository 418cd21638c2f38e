#include "backends/cpu/plans/execution.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "backends/cpu/kernels/loop_meter.h"
#include "backends/cpu/plans/region_runner.h"
#include "base/refusal.h"
#include "base/threads.h"

namespace flatgrad::cpu {

using kernels::NowNs;
using runtime::Team;

std::unique_ptr<runtime::Execution> CpuExecutable::NewExecution() const {
  return std::make_unique<CpuExecution>(*this);
}

CpuExecution::CpuExecution(const CpuExecutable& plan)
    : plan_(plan), flow_(plan), guards_(plan), pointers_(plan.addresses.size()) {
  for (int index = 0; index < std::ssize(plan.addresses); ++index) {
    const auto [id, offset_bytes] = plan.addresses[index];
    if (id == kNoBuffer) continue;
    const Buffer& buffer = plan.buffers[id];
    const Patch patch{index, static_cast<int>(buffer.place), offset_bytes};
    if (buffer.kind == Buffer::kConstant) {
      pointers_[index] = const_cast<std::byte*>(plan.constants[buffer.place].data()) + offset_bytes;
    } else if (buffer.kind != Buffer::kArena) {
      (buffer.kind == Buffer::kInput ? input_patches_ : output_patches_).push_back(patch);
    }
  }
}

void CpuExecution::PointInto(std::byte* arena) {
  if (std::exchange(arena_, arena) == arena) return;
  for (size_t index = 0; index < pointers_.size(); ++index) {
    const auto [id, offset_bytes] = plan_.addresses[index];
    if (id == kNoBuffer || plan_.buffers[id].kind != Buffer::kArena) continue;
    pointers_[index] = arena + plan_.buffers[id].place + offset_bytes;
  }
}

void CpuExecution::Run(const ops::Buffers& buffers, runtime::Workspace& workspace,
                       const ops::RunControl& control, StepTime* times) {
  control_ = control;
  PointInto(ReserveClosed(workspace.arena, plan_.arena_bytes));
  times_ = times;
  for (const Patch& patch : input_patches_) {
    pointers_[patch.address] =
        const_cast<std::byte*>(buffers.inputs[patch.tensor]) + patch.offset_bytes;
  }
  for (const Patch& patch : output_patches_) {
    pointers_[patch.address] = buffers.outputs[patch.tensor] + patch.offset_bytes;
  }
  const auto reserve = [&](int threads) {
    const int64_t bytes = threads * (plan_.thread_scratch_bytes + kGuardBytes);
    thread_scratch_ = ReserveClosed(workspace.scratch, bytes);
    guards_.Watch(arena_, thread_scratch_, threads);
  };
  const Range all = {0, static_cast<int>(plan_.steps.size())};
  const int threads = plan_.uses_threads ? runtime::EngageThreads() : 1;
  if (threads == 1) {
    reserve(1);
    return RunSteps(all, 1);
  }
  Team::With(threads, [&](Team& team) {
    reserve(team.size());
    if (!plan_.branches()) return RunSteps(all, threads);
    flow_.Run(team, [&](Range steps) { RunSteps(steps, threads); });
  });
}

void CpuExecution::RunSteps(Range steps, int threads) {
  const int64_t scratch_bytes = plan_.thread_scratch_bytes + kGuardBytes;
  const int seat = threads > 1 ? Team::seat() : 0;
  for (int index = steps.begin; index < steps.end; ++index) {
    const Step& step = plan_.steps[index];
    if (control_.cancelled != nullptr) control_.RefuseIfCancelled();
    guards_.Enter(step);
    const absl::Cleanup leave = [&] { guards_.Leave(step); };
    const int used = std::min(threads, step.threads);
    std::byte* scratch = thread_scratch_ + (used == 1 ? seat * scratch_bytes : 0);
    const int64_t start_ns = times_ != nullptr ? NowNs() : 0;
    try {
      RunStep(step, {used, scratch, scratch_bytes});
    } catch (const Refusal& refusal) {
      throw runtime::LineRefusal{step.origin, refusal.status};
    }
    if (times_ != nullptr) times_[index] = {start_ns, NowNs(), seat};
  }
}

void CpuExecution::RunStep(const Step& step, const kernels::Workers& workers) const {
  std::byte* scratch = pointers_[step.first_address];
  std::byte* const* inputs = pointers_.data() + step.first_address + 1;
  std::byte* const* outputs = inputs + step.input_count;
  if (step.region.empty())
    return step.kernel.run({{inputs, outputs}, scratch, workers, nullptr, control_});

  const RegionRunner region(step.region, outputs + step.output_count,
                            scratch + step.kernel.needs.scratch_bytes,
                            step.kernel.needs.thread_scratch_bytes);
  region.Start(workers);
  if (step.primitive != nullptr) {
    step.kernel.run({{inputs, outputs}, scratch, workers, &region, control_});
  } else {
    region.RunParts(workers);
  }
  region.Finish(workers);
}

}  // namespace flatgrad::cpu
