// The engine's use of oneTBB, in a process that is somebody else's. Internal.
//
// Work runs in the caller's arena and floating-point mode. It never belongs to the caller's task
// group, whose cancellation would skip parts of it with no error. A forked child has none of its
// parent's threads, whose locks may stay held for ever, so there everything runs on the caller.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"

namespace flatgrad::runtime {

// How many threads there are for the caller's work.
int ArenaThreads();
// The same, for a caller who is about to use them.
int EngageThreads();

// The cores that the process may run on, or fewer if its container's CPU quota pays for fewer.
int DefaultThreads();
// Runs `work` on this thread, with DefaultThreads() unless the caller's arena has a size of its
// own.
void WithDefaultThreads(absl::FunctionRef<void()> work);
// Runs `work` on this thread, with `count` threads or as many as the process allows oneTBB.
void WithThreads(int count, absl::FunctionRef<void()> work);

// Calls work(index) for each index in [0, count). Of the refusals (refusal.h), that of the lowest
// index reaches the caller. A thread that waits, here or inside `work`, starts nothing else.
void ForEachInParallel(size_t count, absl::FunctionRef<void(size_t)> work);

// Work that another thread does meanwhile, if there is one.
class BackgroundTask {
 public:
  BackgroundTask();
  ~BackgroundTask();  // Waits.

  void Start(std::function<void()> work);  // It must not throw.
  void Wait();

 private:
  struct Group;
  std::unique_ptr<Group> group_;
};

}  // namespace flatgrad::runtime
