#include "backends/cpu/plans/execution.h"

#include <oneapi/tbb/task_arena.h>

#include <algorithm>

#include "backends/cpu/kernels/loop_meter.h"
#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/region_runner.h"
#include "base/refusal.h"
#include "base/threads.h"

namespace flatgrad::cpu {

using kernels::NowNs;

std::unique_ptr<runtime::Execution> CpuExecutable::NewExecution() const {
  return std::make_unique<CpuExecution>(*this);
}

CpuExecution::CpuExecution(const CpuExecutable& plan)
    : plan_(plan), pointers_(plan.addresses.size()) {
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
  for (const Patch& patch : input_patches_) {
    pointers_[patch.address] =
        const_cast<std::byte*>(buffers.inputs[patch.tensor]) + patch.offset_bytes;
  }
  for (const Patch& patch : output_patches_) {
    pointers_[patch.address] = buffers.outputs[patch.tensor] + patch.offset_bytes;
  }
  const int threads = plan_.uses_threads ? runtime::EngageThreads() : 1;
  const int64_t scratch_bytes = plan_.thread_scratch_bytes + kGuardBytes;
  thread_scratch_ = ReserveClosed(workspace.scratch, threads * scratch_bytes);
  const kernels::Workers workers(threads, thread_scratch_, scratch_bytes);
  for (const Range wave : plan_.waves) {
    if (wave.size() == 1) {
      RunTask(plan_.tasks[wave.begin], /*whole_wave=*/true, workers, times);
      continue;
    }
    const OpenBuffers open(plan_, plan_.StepsOf(wave), arena_, thread_scratch_, threads);
    workers.For(wave.size(), [&](int64_t task, std::byte* scratch) {
      RunTask(plan_.tasks[wave.begin + task], /*whole_wave=*/false, workers.Serial(scratch), times);
    });
  }
}

void CpuExecution::RunTask(Range task, bool whole_wave, const kernels::Workers& workers,
                           StepTime* times) const {
  // Workers of one thread are alone with their scratch already.
  const kernels::Workers alone = workers.threads() == 1 ? workers : workers.Serial(thread_scratch_);
  for (int index = task.begin; index < task.end; ++index) {
    const Step& step = plan_.steps[index];
    if (control_.cancelled != nullptr) control_.RefuseIfCancelled();
    const OpenBuffers open(plan_, {index, whole_wave ? index + 1 : index}, arena_, thread_scratch_,
                           workers.threads());
    const int64_t start_ns = times != nullptr ? NowNs() : 0;
    try {
      RunStep(step, step.splits ? workers : alone);
    } catch (const Refusal& refusal) {
      throw runtime::LineRefusal{step.origin, refusal.status};
    }
    if (times != nullptr) {
      times[index] = {start_ns, NowNs(), std::max(0, tbb::this_task_arena::current_thread_index())};
    }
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
