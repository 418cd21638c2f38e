#include "backends/cpu/plans/task_flow.h"

#include <gtest/gtest.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include "base/refusal.h"

namespace flatgrad::cpu {
namespace {

using runtime::Team;

// Task i is step i, and waits for up to three earlier ones. One in four is the caller's.
CpuExecutable RandomTasks(int count) {
  CpuExecutable plan;
  std::mt19937 random(count);
  for (int index = 0; index < count; ++index) {
    const double seat = index % 4 == 0 ? Task::kCaller : static_cast<double>(random() % 10) / 10;
    plan.tasks.push_back({.steps = {index, index + 1}, .seat = seat});
    for (int source = index - 1; source >= 0 && plan.tasks[index].waits < 3; --source) {
      if (random() % 5 != 0) continue;
      plan.tasks[source].followers.push_back(index);
      ++plan.tasks[index].waits;
    }
  }
  return plan;
}

void WithAndWithoutHelpers(absl::FunctionRef<void(Team&)> work) {
  const tbb::global_control allow(tbb::global_control::max_allowed_parallelism, 4);
  for (const int reserved : {1, 4})
    tbb::task_arena(4, reserved).execute([&] { Team::With(4, work); });
}

TEST(TaskFlow, RunsEachTaskOnceAfterThoseThatItWaitsForThoughItHoldsARunOfItsOwn) {
  const CpuExecutable outer = RandomTasks(60);
  const CpuExecutable inner = RandomTasks(9);
  TaskFlow flow(outer);
  WithAndWithoutHelpers([&](Team& team) {
    std::vector<std::atomic<int>> arrived(outer.tasks.size());
    std::atomic<int> inner_steps = 0;
    flow.Run(team, [&](Range steps) {
      const Task& task = outer.tasks[steps.begin];
      EXPECT_EQ(arrived[steps.begin].exchange(-1), task.waits);
      EXPECT_TRUE(!task.on_caller() || Team::seat() == 0);
      thread_local bool inside = false;
      EXPECT_FALSE(std::exchange(inside, true));
      TaskFlow(inner).Run(team, [&](Range) {
        std::this_thread::yield();
        ++inner_steps;
      });
      inside = false;
      for (const int follower : task.followers) ++arrived[follower];
    });
    EXPECT_EQ(inner_steps, 60 * 9);
  });
}

TEST(TaskFlow, PassesOnTheEarliestFailureAndRunsNothingThatWaitsForIt) {
  const CpuExecutable plan = RandomTasks(40);
  TaskFlow flow(plan);
  WithAndWithoutHelpers([&](Team& team) {
    for (const int first : {21, 8, 39}) {
      const auto run_steps = [&](Range steps) {
        EXPECT_EQ(std::ranges::count(plan.tasks[first].followers, steps.begin), 0);
        Require(steps.begin < first, "task ", steps.begin);
      };
      EXPECT_EQ(Guarded([&] { flow.Run(team, run_steps); }).message(),
                absl::StrCat("task ", first));
    }
  });
}

}  // namespace
}  // namespace flatgrad::cpu
