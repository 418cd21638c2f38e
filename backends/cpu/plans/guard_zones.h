// Under AddressSanitizer, a step that touches a byte of the arena or of the threads' scratch
// outside what it declares is reported. In any other build all of this compiles to nothing.
// Internal.
#pragma once

#include <algorithm>
#include <cstddef>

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

// At least so many bytes, which no step may touch until an OpenBuffers says so. A block that has to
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

// While it lives, what some steps declare may be touched. That holds for all threads alike, so the
// steps of a parallel wave are opened together.
class OpenBuffers {
 public:
  OpenBuffers(const CpuExecutable& plan, Range steps, const std::byte* arena,
              const std::byte* thread_scratch, int threads)
      : plan_(plan), steps_(steps), arena_(arena), scratch_(thread_scratch), threads_(threads) {
    if constexpr (kGuardBytes > 0) Set(true);
  }
  OpenBuffers(const OpenBuffers&) = delete;
  OpenBuffers& operator=(const OpenBuffers&) = delete;
  ~OpenBuffers() {
    if constexpr (kGuardBytes > 0) Set(false);
  }

 private:
  void Set(bool touchable) const {
    int64_t scratch_bytes = 0;
    for (const Step& step : absl::MakeSpan(plan_.steps).subspan(steps_.begin, steps_.size())) {
      for (const BufferIds* uses : {&step.reads, &step.writes}) {
        for (const int id : *uses) {
          const Buffer& buffer = plan_.buffers[id];
          if (buffer.kind != Buffer::kArena) continue;
          SetTouchable(arena_ + buffer.place, buffer.bytes, touchable);
        }
      }
      scratch_bytes = std::max(scratch_bytes, step.thread_scratch_bytes());
    }
    for (int thread = 0; thread < threads_; ++thread) {
      SetTouchable(scratch_ + thread * (plan_.thread_scratch_bytes + kGuardBytes), scratch_bytes,
                   touchable);
    }
  }

  const CpuExecutable& plan_;
  Range steps_;
  const std::byte* arena_;
  const std::byte* scratch_;
  int threads_;
};

}  // namespace flatgrad::cpu
