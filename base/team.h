// Threads that stay together for a whole run, so that its loops and tasks cost no fork and join.
// Internal.
//
// The caller has seat 0. The others are tasks of its oneTBB arena, which are called when there is
// work for them, and leave when the run ends or has had none for a while. Nothing waits for a
// thread that has not begun: whatever is left, the others take over. A team allocates only the
// first time that a thread leads one of its size.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <vector>

#include "absl/functional/function_ref.h"

namespace flatgrad::runtime {

// Of the exceptions of numbered pieces of work, keeps that of the lowest number: the one that a
// single thread would have met.
class FirstFailure {
 public:
  // Skips work that comes after a failure.
  template <typename Work>
  void Attempt(int64_t number, Work work) {
    if (number > first_.load(std::memory_order_relaxed)) return;
    try {
      work();
    } catch (...) {
      // The end of a thread, as Python ends its daemons, is no exception and must go on.
      if (std::current_exception() == nullptr) throw;
      Keep(number);
    }
  }

  // Throws what was kept, if anything, and forgets it. All attempts must be over.
  void Rethrow();

 private:
  void Keep(int64_t number);

  std::atomic<int64_t> first_ = INT64_MAX;
  std::exception_ptr exception_;
  std::mutex mutex_;
};

class Team {
 public:
  using Body = absl::FunctionRef<void(int64_t part, std::byte* scratch)>;

  // Work for one thread, which may share out loops of its own. It must not throw.
  struct Task {
    const absl::FunctionRef<void(int index)>* run = nullptr;  // The same for related tasks.
    int index = 0;
    Task* next = nullptr;  // The team's to use.
  };

  // Runs `work` on this thread, in the team that it is a member of, or else in a new one. That is
  // smaller than `size` if the machine has far fewer cores.
  static void With(int size, absl::FunctionRef<void(Team&)> work);
  // Runs `work` outside any team, as work in another arena or isolation must.
  static void Without(absl::FunctionRef<void()> work);

  explicit Team(int size);
  ~Team();

  // Runs `work` on this thread, in seat 0.
  void Lead(absl::FunctionRef<void(Team&)> work);

  int size() const { return size_; }
  static int seat();  // Of this thread, or 0 outside a team.

  // Runs the parts on up to `threads` members, this one among them, and returns when all are done.
  // Each member starts on its own contiguous share, and then takes from the ends of the others'. A
  // body gets the block of `scratch` that belongs to its seat, and must not share out a loop.
  void Share(int threads, int64_t parts, Body body, std::byte* scratch, int64_t scratch_bytes);

  // Leaves `task` for the member in `seat`, or else for any that is idle.
  void Post(Task& task, int seat);
  // Until `count` is `target`, works on any loop and on the tasks that are related to `relative`.
  void HelpUntil(const std::atomic<int>& count, int target, const Task& relative);

 private:
  struct Desk;
  struct Helpers;

  void Staff(int seats);
  void Call(int count);
  int TakeSeat();
  void Serve();
  bool RunTask(Desk& desk, const Task* relative);
  bool Help(int seat, const Task* relative, bool steals);

  const int size_;
  const bool crowded_;
  std::vector<Desk> desks_;     // For each seat.
  Helpers* helpers_ = nullptr;  // While a run lasts.
};

}  // namespace flatgrad::runtime
