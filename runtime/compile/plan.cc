#include "runtime/compile/plan.h"

#include <algorithm>

#include "base/free_memory.h"
#include "graph/mirror.h"

namespace flatgrad::runtime {
namespace {

void AllocateOutputs(const Plan& plan, std::vector<Tensor>& outputs, const RunMemory& memory) {
  outputs.resize(plan.output_types.size());
  const auto fits = [&](size_t index) {
    return outputs[index] && outputs[index].type() == plan.output_types[index];
  };
  // Nothing of this is touched before the run, so the system would grant each part alone.
  int64_t new_bytes = 0;
  if (plan.backend->device() == nullptr) {
    new_bytes = std::max<int64_t>(plan.executable->arena_bytes - memory.workspace.arena.bytes, 0);
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (fits(index) || outputs[index].mirror() != nullptr) continue;
    outputs[index] = {};
    new_bytes = std::min(new_bytes + plan.output_types[index].bytes(), INT64_MAX / 2);
  }
  if (new_bytes > 0 && !HasRoomFor(new_bytes)) {
    RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(new_bytes));
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (fits(index)) continue;
    outputs[index] = Tensor::Uninitialized(plan.output_types[index], outputs[index].device());
  }
}

}  // namespace

void RefuseInUsersNames(const Plan& plan, const LineRefusal& line) {
  if (line.origin < 0) throw Refusal{line.status};
  throw Refusal{Within(Describe(plan.graph->nodes[line.origin]), line.status)};
}

void RunMemory::Feed(const Backend& backend, absl::Span<const Tensor> inputs) {
  if (const Device* device = backend.device()) return transfers.Send(*device, inputs, fed);
  fed.resize(inputs.size());
  std::ranges::transform(inputs, fed.begin(), &Tensor::data<std::byte>);
}

std::byte* RunMemory::ReserveSlot(const Backend& backend, size_t slot, int64_t bytes) {
  if (slot >= slots.size()) slots.resize(slot + 1);
  if (!slots[slot] || slots[slot].bytes() < bytes) {
    slots[slot] = {};
    slots[slot] = Tensor::Uninitialized({kUInt8, {bytes}}, backend.device());
  }
  return const_cast<std::byte*>(SlotAddress(slot));
}

const std::byte* RunMemory::SlotAddress(size_t slot) const {
  return slots[slot].mirror() != nullptr ? slots[slot].mirror()->address() : slots[slot].data();
}

int64_t RunMemory::bytes() const {
  int64_t total = workspace.arena.bytes;
  for (const Tensor& slot : slots) total += slot ? slot.bytes() : 0;
  return total;
}

const std::byte* const* RunMemory::Gather(const Plan& plan, const std::byte* const* given) {
  if (plan.sources.empty()) return given;
  gathered.clear();
  for (const auto [kind, index, offset_bytes] : plan.sources) {
    const std::byte* start = kind == OperandSource::kFed    ? given[index]
                             : kind == OperandSource::kSlot ? SlotAddress(index)
                                                            : plan.constants[index].data();
    gathered.push_back(start + offset_bytes);
  }
  return gathered.data();
}

PlanRun::PlanRun(const Plan& plan) : plan_(plan), execution_(plan.executable->NewExecution()) {}

void PlanRun::Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs, RunMemory& memory,
                  const ops::RunControl& control, absl::Span<const Donation> shared) {
  std::vector<Tensor> copies;
  for (const Donation& donation : shared) {
    if (std::ranges::find(plan_.donations, donation) != plan_.donations.end()) continue;
    if (copies.empty()) copies.assign(inputs.begin(), inputs.end());
    copies[donation.input] = inputs[donation.input].Clone();
  }
  const Device* device = plan_.backend->device();
  try {
    AllocateOutputs(plan_, outputs, memory);
    memory.Feed(*plan_.backend, copies.empty() ? inputs : copies);
    if (device != nullptr) {
      memory.transfers.Expect(*device, absl::MakeSpan(outputs), memory.outputs);
    } else {
      memory.outputs.resize(outputs.size());
      std::ranges::transform(outputs, memory.outputs.begin(), &Tensor::mutable_data<std::byte>);
    }
  } catch (const Refusal& refusal) {
    if (device != nullptr) device->Wait();  // The caller is about to let go of what is on its way.
    RefuseInUsersNames(plan_, {plan_.executable->largest_origin, refusal.status});
  }
  Run({memory.fed.data(), memory.outputs.data()}, memory, control, [&] {
    if (device != nullptr) memory.transfers.Receive(*device, absl::MakeSpan(outputs));
  });
}

void PlanRun::Run(const ops::Buffers& buffers, RunMemory& memory, const ops::RunControl& control) {
  Run(buffers, memory, control, [] {});
}

void PlanRun::Run(const ops::Buffers& buffers, RunMemory& memory, const ops::RunControl& control,
                  const auto& before_waiting) {
  try {
    execution_->Run({memory.Gather(plan_, buffers.inputs), buffers.outputs}, memory.workspace,
                    control);
    before_waiting();
    execution_->Wait();
  } catch (const LineRefusal& line) {
    RefuseInUsersNames(plan_, line);
  }
}

Profile MeasureLatestRun(const Plan& plan, RunMemory& memory, double seconds) {
  memory.workspace = {};  // It makes room for the timed runs' own.
  try {                   // A custom op may behave otherwise in a later run.
    return plan.executable->Measure({memory.Gather(plan, memory.fed.data()), memory.outputs.data()},
                                    seconds);
  } catch (const LineRefusal& line) {
    RefuseInUsersNames(plan, line);
  }
}

}  // namespace flatgrad::runtime
