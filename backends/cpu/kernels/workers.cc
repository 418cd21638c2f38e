#include "backends/cpu/kernels/workers.h"

#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <utility>

#include "backends/cpu/kernels/loop_meter.h"
#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

constexpr int kMaxShares = 64;  // More threads than this double up on shares.

struct alignas(kAlignmentBytes) Share {
  int64_t next;
  int64_t end;
};

thread_local LoopMeter* meter = nullptr;

void RunMetered(int64_t parts, absl::FunctionRef<void(int64_t, std::byte*)> body,
                std::byte* scratch) {
  LoopMeter::Loop loop{NowNs()};
  loop.end_ns = loop.start_ns;
  for (int64_t part = 0; part < parts; ++part) {
    body(part, scratch);
    const int64_t start_ns = std::exchange(loop.end_ns, NowNs());
    loop.longest_part_ns = std::max(loop.longest_part_ns, loop.end_ns - start_ns);
  }
  meter->loops.push_back(loop);
}

}  // namespace

int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

LoopMeter::LoopMeter() { meter = this; }
LoopMeter::~LoopMeter() { meter = nullptr; }

void Workers::For(int64_t parts, absl::FunctionRef<void(int64_t, std::byte*)> body) const {
  if (threads_ == 1 || parts <= 1) {
    for (int64_t part = 0; part < parts; ++part) body(part, scratch_);
    return;
  }
  if (meter != nullptr) return RunMetered(parts, body, scratch_);
  const int helpers = static_cast<int>(std::min<int64_t>(threads_, parts)) - 1;
  const int count = std::min(helpers + 1, kMaxShares);
  Share shares[kMaxShares];
  for (int i = 0; i < count; ++i) shares[i] = {parts * i / count, parts * (i + 1) / count};
  const auto work = [&] {
    const int slot = tbb::this_task_arena::current_thread_index();
    std::byte* scratch = scratch_ + slot * scratch_bytes_;
    for (int i = 0; i < count; ++i) {
      Share& share = shares[(slot + i) % count];
      // Relaxed: the counter only hands out numbers. The group's wait publishes the results.
      const std::atomic_ref<int64_t> next(share.next);
      for (int64_t part; (part = next.fetch_add(1, std::memory_order_relaxed)) < share.end;) {
        body(part, scratch);
      }
    }
  };
  // Isolated, so that a thread which waits here cannot start another run that shares its scratch.
  tbb::this_task_arena::isolate([&] {
    // Beyond the reach of the host's cancellations, and in this thread's floating-point mode.
    tbb::task_group_context context(tbb::task_group_context::isolated,
                                    tbb::task_group_context::fp_settings);
    tbb::task_group group(context);
    for (int i = 0; i < helpers; ++i) group.run([&work] { work(); });
    group.run_and_wait(work);
  });
}

void Workers::ForRanges(int64_t count, int64_t grain,
                        absl::FunctionRef<void(int64_t, int64_t, std::byte*)> body) const {
  For(DivideRoundingUp(count, grain), [&](int64_t part, std::byte* scratch) {
    body(part * grain, std::min(count, (part + 1) * grain), scratch);
  });
}

}  // namespace flatgrad::kernels
