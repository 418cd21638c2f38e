#include "runtime/compile/plan.h"

#include <algorithm>

#include "base/free_memory.h"

namespace flatgrad::runtime {
namespace {

[[noreturn]] void RefuseInUsersNames(const Plan& plan, const LineRefusal& line) {
  if (line.origin < 0) throw Refusal{line.status};
  throw Refusal{Within(Describe(plan.graph->nodes[line.origin]), line.status)};
}

}  // namespace

PlanRun::PlanRun(const Plan& plan)
    : plan_(plan),
      execution_(plan.executable->NewExecution()),
      untouched_bytes_(plan.executable->arena_bytes),
      outputs_(plan.output_types.size() - plan.result_guards.size()) {
  for (const TensorType& type : ops::TypeSpan(plan.output_types).subspan(outputs_.size())) {
    outputs_.push_back(guarded_.emplace_back(plan.backend->Allocate(type)).mutable_data());
  }
}

bool PlanRun::Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
                  const ops::RunControl& control) {
  outputs.resize(outputs_.size() - guarded_.size());
  // Nothing of this is touched before the run, so the system would grant each part alone.
  int64_t new_bytes = untouched_bytes_;
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index] && outputs[index].type() == plan_.output_types[index]) continue;
    outputs[index] = {};
    new_bytes = std::min(new_bytes + plan_.output_types[index].bytes(), INT64_MAX / 2);
  }
  if (new_bytes > 0 && !HasRoomFor(new_bytes)) {
    RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(new_bytes));
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (!outputs[index]) outputs[index] = plan_.backend->Allocate(plan_.output_types[index]);
    outputs_[index] = outputs[index].mutable_data();
  }
  inputs_.resize(inputs.size());
  std::ranges::transform(inputs, inputs_.begin(), &Tensor::data<std::byte>);
  return Run({inputs_.data(), outputs_.data()}, control);
}

bool PlanRun::Run(ops::Buffers buffers, const ops::RunControl& control) {
  if (!guarded_.empty() && buffers.outputs != outputs_.data()) {
    std::copy_n(buffers.outputs, outputs_.size() - guarded_.size(), outputs_.begin());
    buffers.outputs = outputs_.data();
  }
  untouched_bytes_ = 0;
  try {
    execution_->Run(buffers, workspace_, control);
    execution_->Wait();
  } catch (const LineRefusal& line) {
    RefuseInUsersNames(plan_, line);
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

std::vector<Tensor> PlanRun::GuardsSeen() const {
  std::vector<Tensor> seen = plan_.result_guards;
  seen.resize(changed_guard_);
  seen.push_back(plan_.backend->Copy(guarded_[changed_guard_]));
  return seen;
}

Profile PlanRun::Measure(absl::Span<const Tensor> inputs, double seconds) && {
  constexpr char kChanged[] = "a value that decides a shape changed during the run";
  std::vector<Tensor> outputs;
  Require(Run(inputs, outputs), kChanged);
  workspace_ = {};  // Its memory makes room for the timed one's.
  try {             // A custom op may behave otherwise in a later run.
    return plan_.executable->Measure({inputs_.data(), outputs_.data()}, seconds);
  } catch (const LineRefusal& line) {
    RefuseInUsersNames(plan_, line);
  } catch (const GuardChanged&) {
    Refuse(kChanged);
  }
}

}  // namespace flatgrad::runtime
