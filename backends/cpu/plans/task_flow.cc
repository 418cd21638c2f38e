#include "backends/cpu/plans/task_flow.h"

namespace flatgrad::cpu {

using runtime::Team;

TaskFlow::TaskFlow(const CpuExecutable& plan)
    : tasks_(plan.tasks), states_(plan.branches() ? plan.tasks.size() + 1 : 0) {
  for (int index = 0; index < std::ssize(tasks_); ++index) {
    if (tasks_[index].on_caller()) continue;
    if (tasks_[index].waits == 0) first_.push_back(index);
    if (tasks_[index].followers.empty()) ++loose_ends_;
  }
}

void TaskFlow::Run(Team& team, absl::FunctionRef<void(Range)> run_steps) {
  Team::Task relative;
  const auto post = [&](int index) {
    State& state = states_[index];
    state.arrived.store(0, std::memory_order_relaxed);
    state.posted = {relative.run, index};
    team.Post(state.posted, static_cast<int>(tasks_[index].seat * team.size()));
  };
  // After a failure the later tasks do nothing, but still count down, so the run ends as always. It
  // may end as soon as a task has counted itself in for the last time, so nothing is read after
  // that. A member runs first what was posted last.
  const auto run = [&](int index) {
    const Task& task = tasks_[index];
    failure_.Attempt(index, [&] { run_steps(task.steps); });
    if (task.followers.empty()) {
      if (!task.on_caller()) ++states_.back().arrived;
      return;
    }
    const int* const first = task.followers.data();
    for (const int* next = first + task.followers.size(); next != first;) {
      const int follower = *--next;
      const int posted_at = tasks_[follower].on_caller() ? 0 : tasks_[follower].waits;
      if (posted_at == 1 || ++states_[follower].arrived == posted_at) post(follower);
    }
  };
  const absl::FunctionRef<void(int)> run_posted = run;
  relative.run = &run_posted;
  const auto await = [&](State& state, int count) {
    if (count == 0) return;
    team.HelpUntil(state.arrived, count, relative);
    state.arrived.store(0, std::memory_order_relaxed);
  };

  for (size_t i = first_.size(); i-- > 0;) post(first_[i]);
  for (int index = 0; index < std::ssize(tasks_); ++index) {
    if (!tasks_[index].on_caller()) continue;
    await(states_[index], tasks_[index].waits);
    run(index);
  }
  await(states_.back(), loose_ends_);
  failure_.Rethrow();
}

}  // namespace flatgrad::cpu
