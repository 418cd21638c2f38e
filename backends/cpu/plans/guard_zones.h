// Under AddressSanitizer, a step that touches a byte of the arena or of the threads' scratch
// outside what it declares is reported. In any other build all of this compiles to nothing.
// Internal.
#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <vector>

#include "absl/base/config.h"
#include "backends/cpu/plans/executable.h"
#include "base/memory.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace flatgrad::cpu {

// kGuardBytes follow each buffer of the arena, and each thread's scratch.
#ifdef ABSL_HAVE_ADDRESS_SANITIZER
inline constexpr int64_t kGuardBytes = kAlignmentBytes;
inline void SetTouchable(const std::byte* start, int64_t bytes, bool touchable) {
  (touchable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(start, bytes);
}
#else
inline constexpr int64_t kGuardBytes = 0;
inline void SetTouchable(const std::byte* /*start*/, int64_t /*bytes*/, bool /*touchable*/) {}
#endif

// At least so many bytes, which no step may touch until GuardZones opens them. A block that has to
// grow gains a quarter or more, so that a sequence that gets longer with each call seldom moves it.
inline std::byte* ReserveClosed(runtime::Workspace::Block& block, int64_t bytes) {
  if (bytes > block.bytes || !block.memory) {
    bytes = std::max(bytes, block.bytes + block.bytes / 4);
    block = {};
    block = {AllocateAligned(bytes), bytes};
    SetTouchable(block.memory.get(), bytes, false);
  }
  return block.memory.get();
}

// Keeps open what the running steps declare. That holds for all threads alike.
class GuardZones {
 public:
  explicit GuardZones(const CpuExecutable& plan) : plan_(plan) {
    if constexpr (kGuardBytes > 0) running_.reserve(plan.tasks.size());
  }

  void Watch(const std::byte* arena, const std::byte* thread_scratch, int threads) {
    arena_ = arena;
    scratch_ = thread_scratch;
    threads_ = threads;
  }

  void Enter(const Step& step) {
    if constexpr (kGuardBytes == 0) return;
    const std::lock_guard lock(mutex_);
    Set(step, true);
    running_.push_back(&step);
  }

  void Leave(const Step& step) {
    if constexpr (kGuardBytes == 0) return;
    const std::lock_guard lock(mutex_);
    std::erase(running_, &step);
    Set(step, false);
  }

 private:
  // Changes what `step` declares and no running one does.
  void Set(const Step& step, bool touchable) const {
    for (const BufferIds* uses : {&step.reads, &step.writes}) {
      for (const int id : *uses) {
        const Buffer& buffer = plan_.buffers[id];
        const auto has = [&](const Step* other) {
          return std::ranges::count(other->reads, id) + std::ranges::count(other->writes, id) > 0;
        };
        if (buffer.kind != Buffer::kArena || std::ranges::any_of(running_, has)) continue;
        SetTouchable(arena_ + buffer.place, buffer.bytes, touchable);
      }
    }
    int64_t open = 0;
    for (const Step* other : running_) open = std::max(open, other->thread_scratch_bytes());
    for (int thread = 0; thread < threads_ && step.thread_scratch_bytes() > open; ++thread) {
      SetTouchable(scratch_ + thread * (plan_.thread_scratch_bytes + kGuardBytes) + open,
                   step.thread_scratch_bytes() - open, touchable);
    }
  }

  const CpuExecutable& plan_;
  const std::byte* arena_ = nullptr;
  const std::byte* scratch_ = nullptr;
  int threads_ = 0;
  std::mutex mutex_;
  std::vector<const Step*> running_;
};

}  // namespace flatgrad::cpu
