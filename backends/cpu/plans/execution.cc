#include "backends/cpu/plans/execution.h"

#include <oneapi/tbb/task_arena.h>

#include <algorithm>

#include "backends/cpu/kernels/loop_meter.h"
#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/region_runner.h"
#include "base/free_memory.h"
#include "base/refusal.h"

namespace flatgrad::runtime {
namespace {

using kernels::NowNs;

void RefuseAt(const Plan& plan, int origin, const absl::Status& status) {
  OrRefuse(origin < 0 ? status : Within(Describe(plan.graph->nodes[origin]), status));
}

}  // namespace

Execution::Execution(const Plan& plan)
    : plan_(plan), arena_(AllocateClosed(plan.arena_bytes)), pointers_(plan.addresses.size()) {
  const size_t output_count = plan.output_types.size() - plan.result_guards.size();
  for (size_t index = output_count; index < plan.output_types.size(); ++index) {
    guarded_.push_back(Tensor::Uninitialized(plan.output_types[index]));
  }
  for (int index = 0; index < std::ssize(plan.addresses); ++index) {
    const auto [id, offset_bytes] = plan.addresses[index];
    if (id == kNoBuffer) continue;
    const Buffer& buffer = plan.buffers[id];
    const Patch patch{index, static_cast<int>(buffer.place), offset_bytes};
    if (buffer.kind == Buffer::kArena) {
      pointers_[index] = arena_.get() + buffer.place + offset_bytes;
    } else if (buffer.kind == Buffer::kConstant) {
      pointers_[index] = const_cast<std::byte*>(plan.constants[buffer.place].data()) + offset_bytes;
    } else if (buffer.kind == Buffer::kInput) {
      input_patches_.push_back(patch);
    } else if (static_cast<size_t>(buffer.place) < output_count) {
      output_patches_.push_back(patch);
    } else {
      pointers_[index] = guarded_[buffer.place - output_count].mutable_data() + offset_bytes;
    }
  }
}

void Execution::Bind(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs) {
  outputs.resize(plan_.output_types.size() - guarded_.size());
  // Nothing of this is touched before the run, so the system would grant each part alone.
  int64_t new_bytes = threads_ == 0 ? plan_.arena_bytes : 0;
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index] && outputs[index].type() == plan_.output_types[index]) continue;
    outputs[index] = {};
    new_bytes = std::min(new_bytes + plan_.output_types[index].bytes(), INT64_MAX / 2);
  }
  if (new_bytes > 0 && !HasRoomFor(new_bytes)) {
    RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(new_bytes));
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index]) outputs[index] = Tensor::Uninitialized(plan_.output_types[index]);
  }
  for (const Patch& patch : input_patches_) {
    pointers_[patch.address] =
        const_cast<std::byte*>(inputs[patch.tensor].data()) + patch.offset_bytes;
  }
  for (const Patch& patch : output_patches_) {
    pointers_[patch.address] = outputs[patch.tensor].mutable_data() + patch.offset_bytes;
  }
}

bool Execution::Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
                    const ops::RunControl& control, StepTime* times) {
  control_ = control;
  Bind(inputs, outputs);
  return RunWaves(times);
}

bool Execution::Run(const std::byte* const* inputs, std::byte* const* outputs,
                    const ops::RunControl& control) {
  control_ = control;
  for (const Patch& patch : input_patches_) {
    pointers_[patch.address] = const_cast<std::byte*>(inputs[patch.tensor]) + patch.offset_bytes;
  }
  for (const Patch& patch : output_patches_) {
    pointers_[patch.address] = outputs[patch.tensor] + patch.offset_bytes;
  }
  return RunWaves(nullptr);
}

std::vector<Tensor> Execution::GuardsSeen() const {
  std::vector<Tensor> seen = plan_.result_guards;
  seen.resize(changed_guard_);
  seen.push_back(guarded_[changed_guard_].Clone());
  return seen;
}

bool Execution::RunWaves(StepTime* times) {
  const int threads = plan_.uses_threads ? EngageThreads() : 1;
  const int64_t scratch_bytes = plan_.thread_scratch_bytes + kGuardBytes;
  if (threads > threads_) {
    thread_scratch_ = AllocateClosed(threads * scratch_bytes);
    threads_ = threads;
  }
  const kernels::Workers workers(threads, thread_scratch_.get(), scratch_bytes);
  try {
    for (const Range wave : plan_.waves) {
      if (wave.size() == 1) {
        RunTask(plan_.tasks[wave.begin], /*whole_wave=*/true, workers, times);
        continue;
      }
      const Range steps{plan_.tasks[wave.begin].begin, plan_.tasks[wave.end - 1].end};
      const OpenBuffers open(plan_, steps, arena_.get(), thread_scratch_.get(), threads);
      workers.For(wave.size(), [&](int64_t task, std::byte* scratch) {
        RunTask(plan_.tasks[wave.begin + task], /*whole_wave=*/false, workers.Serial(scratch),
                times);
      });
    }
  } catch (const GuardChanged& changed) {
    const auto guard = std::ranges::find(guarded_, changed.value, &Tensor::data<std::byte>);
    if (guard == guarded_.end())
      Refuse("a loop's results do not have the shapes that were planned");
    changed_guard_ = guard - guarded_.begin();
    return false;
  }
  changed_guard_ = std::ranges::mismatch(guarded_, plan_.result_guards, &Tensor::Identical).in1 -
                   guarded_.begin();
  return changed_guard_ == guarded_.size();
}

void Execution::RunTask(Range task, bool whole_wave, const kernels::Workers& workers,
                        StepTime* times) const {
  // Workers of one thread are alone with their scratch already.
  const kernels::Workers alone =
      workers.threads() == 1 ? workers : workers.Serial(thread_scratch_.get());
  for (int index = task.begin; index < task.end; ++index) {
    const Step& step = plan_.steps[index];
    if (control_.cancelled != nullptr) control_.RefuseIfCancelled();
    const OpenBuffers open(plan_, {index, whole_wave ? index + 1 : index}, arena_.get(),
                           thread_scratch_.get(), workers.threads());
    const int64_t start_ns = times != nullptr ? NowNs() : 0;
    try {
      RunStep(step, step.splits ? workers : alone);
    } catch (const Refusal& refusal) {
      RefuseAt(plan_, step.origin, refusal.status);
    } catch (const OpRefusal& refusal) {
      RefuseAt(plan_, refusal.origin, refusal.status);
    }
    if (times != nullptr) {
      times[index] = {start_ns, NowNs(), std::max(0, tbb::this_task_arena::current_thread_index())};
    }
  }
}

void Execution::RunStep(const Step& step, const kernels::Workers& workers) const {
  std::byte* scratch = pointers_[step.first_address];
  std::byte* const* inputs = pointers_.data() + step.first_address + 1;
  std::byte* const* outputs = inputs + step.input_count;
  if (step.region.empty())
    return step.kernel.run({inputs, outputs, scratch, workers, nullptr, control_});

  const RegionRunner region(step.region, outputs + step.output_count,
                            scratch + step.kernel.scratch_bytes, step.kernel.thread_scratch_bytes);
  region.Start(workers);
  if (step.primitive != nullptr) {
    step.kernel.run({inputs, outputs, scratch, workers, &region, control_});
  } else {
    region.RunParts(workers);
  }
  region.Finish(workers);
}

}  // namespace flatgrad::runtime
