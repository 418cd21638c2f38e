#include "base/threads.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>
#include <pthread.h>

#include <algorithm>
#include <map>

#include "base/control_groups.h"
#include "base/team.h"

namespace flatgrad::runtime {
namespace {

using Context = tbb::task_group_context;

bool lost_threads = false;  // Set in a forked child, while it has only one.

// Ending an arena takes oneTBB's locks.
struct DeleteUnlessForked {
  void operator()(tbb::task_arena* arena) const {
    if (!lost_threads) delete arena;
  }
};

// Each caller has its own arenas, as with oneTBB's, so that none waits for a slot.
void InArenaOf(int threads, absl::FunctionRef<void()> work) {
  thread_local std::map<int, std::unique_ptr<tbb::task_arena, DeleteUnlessForked>> arenas;
  auto& arena = arenas[threads];
  if (arena == nullptr) arena.reset(new tbb::task_arena(threads));
  arena->execute([&] { Team::Without(work); });
}

std::optional<int> CpuQuota() {
  static const std::optional<int> kQuota = FindCpuQuota();
  return kQuota;
}

}  // namespace

int ArenaThreads() { return lost_threads ? 1 : tbb::this_task_arena::max_concurrency(); }

int EngageThreads() {
  const int threads = ArenaThreads();
  // Only from here on, so that the children of a process that has merely loaded a model get
  // threads.
  if (threads > 1) {
    [[maybe_unused]] static const int kWatchesForks =
        pthread_atfork(nullptr, nullptr, [] { lost_threads = true; });
  }
  return threads;
}

int DefaultThreads() {
  const int cores = tbb::info::default_concurrency();
  return std::min(cores, CpuQuota().value_or(cores));
}

void WithDefaultThreads(absl::FunctionRef<void()> work) {
  if (!CpuQuota() || ArenaThreads() <= *CpuQuota() ||
      ArenaThreads() != tbb::info::default_concurrency()) {
    return Team::Without(work);
  }
  InArenaOf(*CpuQuota(), work);
}

void WithThreads(int count, absl::FunctionRef<void()> work) {
  if (lost_threads || count == ArenaThreads()) return work();
  // oneTBB would print a warning of a larger arena.
  using Control = tbb::global_control;
  const size_t allowed = Control::active_value(Control::max_allowed_parallelism);
  InArenaOf(static_cast<int>(std::min<size_t>(count, allowed)), work);
}

void ForEachInParallel(size_t count, absl::FunctionRef<void(size_t)> work) {
  if (count <= 1 || EngageThreads() == 1) {
    for (size_t index = 0; index < count; ++index) work(index);
    return;
  }
  FirstFailure failure;
  const auto attempt = [&](size_t index) {
    const auto isolated = [&] { tbb::this_task_arena::isolate([&] { work(index); }); };
    failure.Attempt(static_cast<int64_t>(index), [&] { Team::Without(isolated); });
  };
  tbb::this_task_arena::isolate([&] {
    Context context(Context::isolated, Context::fp_settings);
    tbb::parallel_for(size_t{0}, count, attempt, context);
  });
  failure.Rethrow();
}

struct BackgroundTask::Group {
  Context context{Context::isolated, Context::fp_settings};
  tbb::task_group tasks{context};
};

BackgroundTask::BackgroundTask() = default;
BackgroundTask::~BackgroundTask() { Wait(); }

void BackgroundTask::Start(std::function<void()> work) {
  if (EngageThreads() == 1) return work();
  if (!group_) group_ = std::make_unique<Group>();
  group_->tasks.run(std::move(work));
}

void BackgroundTask::Wait() {
  if (lost_threads) std::ignore = group_.release();
  if (group_) group_->tasks.wait();
}

}  // namespace flatgrad::runtime
