#include "runtime/compile/stage.h"

#include <algorithm>
#include <chrono>

namespace flatgrad::runtime {
namespace {

bool GaveItsGuard(const Plan::EarlyStage& early, const RunMemory& memory) {
  return !early.guard || GuardOf(*early.stage, memory).Identical(early.guard);
}

// The call itself works on the host's memory.
void CallFromDevice(const Stage& stage, const Device& device, RunMemory& memory,
                    const ops::RunControl& control) {
  const Plan& plan = stage.plan;
  const std::byte* const* sources = memory.Gather(plan, memory.fed.data());
  std::vector<const std::byte*> operands(sources, sources + plan.sources.size());
  std::vector<Tensor> copies;
  for (size_t index = 0; index < operands.size(); ++index) {
    if (plan.sources[index].kind == OperandSource::kConstant) continue;
    Tensor& copy = copies.emplace_back(Tensor::Uninitialized(plan.input_types[index]));
    device.Download(copy.mutable_data(), operands[index], copy.bytes());
    operands[index] = copy.data();
  }
  device.Wait();
  std::vector<Tensor> results(stage.slots.size());
  const auto reserve = [&](size_t result, int64_t bytes) {
    return (results[result] = Tensor::Uninitialized({kUInt8, {bytes}})).mutable_data();
  };
  stage.call(operands.data(), reserve, control);
  for (size_t index = 0; index < results.size(); ++index) {
    const Tensor& result = results[index];
    if (!result) continue;
    device.Upload(memory.ReserveSlot(*plan.backend, stage.slots[index], result.bytes()),
                  result.data(), result.bytes());
  }
  device.Wait();
}

// One step that does not split, from one warm call.
Profile MeasureCall(const Stage& stage, RunMemory& memory) {
  std::unique_ptr<PlanRun> none;
  const auto start = std::chrono::steady_clock::now();
  RunStage(stage, none, memory, {});
  const int64_t ns = std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  StepProfile step = stage.call_step;
  step.median_ns = static_cast<double>(ns);
  step.time = {0, ns, 0};
  return {.steps = {step}, .work_ns = step.median_ns, .critical_path_ns = step.median_ns};
}

// `later` starts at `end_ns`, which moves to its end.
void Append(Profile later, int64_t& end_ns, Profile& profile) {
  const int64_t start_ns = end_ns;
  for (StepProfile& step : later.steps) {
    step.time.start_ns += start_ns;
    step.time.end_ns += start_ns;
    end_ns = std::max(end_ns, step.time.end_ns);
    profile.steps.push_back(std::move(step));
  }
  profile.work_ns += later.work_ns;
  profile.critical_path_ns += later.critical_path_ns;
  profile.working_bytes = std::max(profile.working_bytes, later.working_bytes);
}

}  // namespace

void RunStage(const Stage& stage, std::unique_ptr<PlanRun>& run, RunMemory& memory,
              const ops::RunControl& control) {
  const Plan& plan = stage.plan;
  const auto reserve = [&](size_t result, int64_t bytes) {
    return memory.ReserveSlot(*plan.backend, stage.slots[result], bytes);
  };
  const Device* device = plan.backend->device();
  if (stage.call && device != nullptr) return CallFromDevice(stage, *device, memory, control);
  if (stage.call) return stage.call(memory.Gather(plan, memory.fed.data()), reserve, control);
  memory.outputs.clear();
  for (const TensorType& type : plan.output_types) {
    memory.outputs.push_back(reserve(memory.outputs.size(), type.bytes()));
  }
  if (!run) run = std::make_unique<PlanRun>(plan);
  run->Run({memory.fed.data(), memory.outputs.data()}, memory, control);
}

Tensor GuardOf(const Stage& stage, const RunMemory& memory) {
  const std::byte* slot = memory.SlotAddress(stage.slots.back());
  const Device* device = stage.plan.backend->device();
  if (device == nullptr) return Tensor::Borrow(stage.plan.output_types.back(), slot, nullptr);
  Tensor guard = Tensor::Uninitialized(stage.plan.output_types.back());
  device->Download(guard.mutable_data(), slot, guard.bytes());
  device->Wait();
  return guard;
}

StagedRun::StagedRun(const Plan& plan) : plan_(plan), early_(plan.stages.size()), last_(plan) {}

size_t StagedRun::RunStages(size_t first, RunMemory& memory, const ops::RunControl& control) {
  for (size_t index = first; index < early_.size(); ++index) {
    RunStage(*plan_.stages[index].stage, early_[index], memory, control);
    if (!GaveItsGuard(plan_.stages[index], memory)) return index;
  }
  return early_.size();
}

Profile Measure(const Plan& plan, absl::Span<const Tensor> inputs, double seconds) {
  const double share = seconds / static_cast<double>(plan.stages.size() + 1);
  RunMemory memory;
  memory.Feed(*plan.backend, inputs);
  Profile profile;
  int64_t end_ns = 0;
  for (const Plan::EarlyStage& early : plan.stages) {
    const Stage& stage = *early.stage;
    std::unique_ptr<PlanRun> run;
    RunStage(stage, run, memory, {});
    Append(stage.call ? MeasureCall(stage, memory) : MeasureLatestRun(stage.plan, memory, share),
           end_ns, profile);
    Require(GaveItsGuard(early, memory), "a value that decides a shape changed during the run");
  }
  std::vector<Tensor> outputs;
  PlanRun(plan).Run(inputs, outputs, memory, {});
  Append(MeasureLatestRun(plan, memory, share), end_ns, profile);
  profile.working_bytes += memory.bytes();
  return profile;
}

}  // namespace flatgrad::runtime
