#include "base/team.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/shared_loop.h"
#include "base/threads.h"

namespace flatgrad::runtime {
namespace {

using namespace std::chrono_literals;

// A thread that has nothing to do first spins. To yield would give its core to any other process
// for milliseconds, while the run's end waits for it: on a busy machine that cost up to half. Only
// a team with more members than cores yields at once, since the thread that it waits for has none.
constexpr auto kCrowdedSpinning = 1ns;
// Then a helper goes back to oneTBB, and to the host's other work. To call it again takes 1 us
// while it is awake, and some tens once it sleeps.
constexpr auto kStaying = 100us;
// A member that cannot leave yields, and if it waits for something long, takes naps.
constexpr auto kYielding = 2ms;
constexpr auto kNap = 100us;
// Polls, of about 30 ns each, between readings of the clock, and before taking another's task.
constexpr int kPollsInARound = 16;
// With more members, a thread that yields waits for all the others to: 64 on 2 cores took three
// times as long as 8.
constexpr int kMostForACore = 4;

class Waiting {
 public:
  explicit Waiting(bool crowded)
      : spinning_(crowded ? Clock::duration(kCrowdedSpinning) : kStaying) {}

  void Pause() {
    if (waited_ < spinning_) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
      if (++polls_ % kPollsInARound != 0) return;
      if (polls_ == kPollsInARound) start_ = Clock::now();
    } else if (waited_ < kYielding) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
    waited_ = Clock::now() - start_;
  }

  bool IsIdle() const { return polls_ >= kPollsInARound; }
  bool IsLong() const { return waited_ >= kStaying; }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::duration spinning_;
  int polls_ = 0;
  Clock::time_point start_;
  Clock::duration waited_{};
};

struct Membership {
  Team* team = nullptr;
  int seat = 0;
};
thread_local Membership membership;

auto Become(Membership member) {
  return absl::Cleanup([before = std::exchange(membership, member)] { membership = before; });
}

}  // namespace

void FirstFailure::Keep(int64_t number) {
  const std::lock_guard lock(mutex_);
  if (number > first_) return;
  first_ = number;
  exception_ = std::current_exception();
}

void FirstFailure::Rethrow() {
  if (exception_ == nullptr) return;
  first_ = INT64_MAX;
  std::rethrow_exception(std::exchange(exception_, nullptr));
}

struct Team::Desk {
  SharedLoop loop;
  alignas(kApartBytes) std::atomic<Task*> tasks = nullptr;  // Changed under the mutex.
  std::mutex mutex;
  std::atomic<bool> taken = false;
};

struct Team::Helpers {
  // Beyond the reach of the host's cancellations, and in the caller's floating-point mode.
  tbb::task_group_context context{tbb::task_group_context::isolated,
                                  tbb::task_group_context::fp_settings};
  tbb::task_group group{context};
  FirstFailure failure;  // To start a thread. The run goes on without it, and fails at its end.
  alignas(kApartBytes) std::atomic<int> count = 0;  // In a seat, or on their way to one.
  alignas(kApartBytes) std::atomic<bool> dismissed = false;
};

Team::Team(int size) : size_(size), crowded_(size > DefaultThreads()), desks_(size) {
  for (Desk& desk : desks_) desk.loop.Reserve(size);
}

Team::~Team() = default;

int Team::seat() { return membership.seat; }

void Team::With(int size, absl::FunctionRef<void(Team&)> work) {
  if (membership.team != nullptr) return work(*membership.team);
  static const int kMostSeats = kMostForACore * tbb::info::default_concurrency();
  size = std::min(size, kMostSeats);
  // A thread may lead a team within a team's task, so it takes out what it uses.
  thread_local std::vector<std::unique_ptr<Team>> spares;
  auto spare = std::ranges::find_if(spares, [&](auto& team) { return team->size_ == size; });
  if (spare == spares.end()) spare = spares.insert(spare, std::make_unique<Team>(size));
  std::unique_ptr<Team> team = std::move(*spare);
  spares.erase(spare);
  const absl::Cleanup keep = [&] { spares.push_back(std::move(team)); };
  team->Lead(work);
}

void Team::Without(absl::FunctionRef<void()> work) {
  const auto outside = Become({});
  work();
}

void Team::Lead(absl::FunctionRef<void(Team&)> work) {
  const auto leader = Become({this, 0});
  if (size_ == 1) return work(*this);  // A forked child must keep out of oneTBB.
  Helpers helpers;
  helpers_ = &helpers;
  // Isolated, so that the wait for the helpers cannot start the host's other work.
  tbb::this_task_arena::isolate([&] {
    const absl::Cleanup dismiss = [&] {
      helpers.dismissed.store(true, std::memory_order_relaxed);
      helpers.group.wait();
    };
    work(*this);
  });
  helpers.failure.Rethrow();
}

void Team::Staff(int seats) {
  if (seats == 1) return;
  int count = helpers_->count.load(std::memory_order_relaxed);
  while (count < seats - 1) {
    if (helpers_->count.compare_exchange_weak(count, seats - 1)) return Call(seats - 1 - count);
  }
}

// Each helper calls two more, so that no thread spends long on it.
void Team::Call(int count) {
  if (count == 0) return;
  const auto arrive = [this, count] {
    if (helpers_->dismissed.load(std::memory_order_relaxed)) return;
    Call(count / 2);
    Call((count - 1) / 2);
    // A member comes here if a user's op waits for oneTBB tasks of its own.
    if (membership.team == nullptr) Serve();
    --helpers_->count;
  };
  helpers_->failure.Attempt(0, [&] { helpers_->group.run(arrive); });
}

// A thread goes back to the seat that it had, whose rows and weights are in its cache. Otherwise it
// takes the lowest, since small loops use only those. There are never more helpers than seats.
int Team::TakeSeat() {
  thread_local int last = 0;
  const auto takes = [&](int seat) {
    return !desks_[seat].taken.load(std::memory_order_relaxed) &&
           !desks_[seat].taken.exchange(true);
  };
  if (last > 0 && last <= helpers_->count && takes(last)) return last;
  for (last = 1; !takes(last);) last = last % (size_ - 1) + 1;
  return last;
}

void Team::Serve() {
  const int seat = TakeSeat();
  const auto member = Become({this, seat});
  for (Waiting waiting(crowded_); !helpers_->dismissed.load(std::memory_order_relaxed);) {
    if (Help(seat, nullptr, waiting.IsIdle())) {
      waiting = Waiting(crowded_);
    } else if (waiting.IsLong()) {
      break;
    } else {
      waiting.Pause();
    }
  }
  desks_[seat].taken = false;
}

bool Team::RunTask(Desk& desk, const Task* relative) {
  if (desk.tasks.load(std::memory_order_relaxed) == nullptr) return false;
  std::unique_lock lock(desk.mutex, std::try_to_lock);
  if (!lock) return false;
  Task* before = nullptr;
  Task* task = desk.tasks.load(std::memory_order_relaxed);
  // A member that waits is inside some step, whose locks another run's task might want.
  while (task != nullptr && relative != nullptr && task->run != relative->run)
    before = std::exchange(task, task->next);
  if (task == nullptr) return false;
  if (before != nullptr) {
    before->next = task->next;
  } else {
    desk.tasks.store(task->next, std::memory_order_relaxed);
  }
  lock.unlock();
  (*task->run)(task->index);
  return true;
}

// Its own tasks come first, since nobody else looks for them soon, while a loop's owner takes over
// whatever share is left. While there is nothing to do, this reads only lines in its own cache.
bool Team::Help(int seat, const Task* relative, bool steals) {
  if (RunTask(desks_[seat], relative)) return true;
  for (Desk& desk : desks_) {
    if (desk.loop.Join(seat)) return true;
  }
  for (int step = 1; steals && step < size_; ++step) {
    if (RunTask(desks_[seat - step + (step > seat ? size_ : 0)], relative)) return true;
  }
  return false;
}

void Team::Share(int threads, int64_t parts, Body body, std::byte* scratch, int64_t scratch_bytes) {
  const int seat = membership.seat;
  const int members = static_cast<int>(std::min<int64_t>(std::min(threads, size_), parts));
  const int first_seat = std::min(seat, size_ - members);
  SharedLoop& loop = desks_[seat].loop;
  loop.Open(first_seat, members, parts, {body, scratch, scratch_bytes});
  Staff(first_seat + members);  // Any sooner, and a helper might find nothing to do and leave.
  loop.Drain(seat);
  Waiting waiting(crowded_);
  loop.Close([&] { waiting.Pause(); });
}

void Team::Post(Task& task, int seat) {
  Desk& desk = desks_[seat];
  {
    const std::lock_guard lock(desk.mutex);
    task.next = desk.tasks.load(std::memory_order_relaxed);
    desk.tasks.store(&task, std::memory_order_relaxed);
  }
  Staff(seat + 1);
}

void Team::HelpUntil(const std::atomic<int>& count, int target, const Task& relative) {
  const int seat = membership.seat;
  for (Waiting waiting(crowded_); count.load(std::memory_order_acquire) != target;) {
    if (Help(seat, &relative, waiting.IsIdle())) {
      waiting = Waiting(crowded_);
    } else {
      waiting.Pause();
    }
  }
}

}  // namespace flatgrad::runtime
