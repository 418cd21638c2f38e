#include "backends/cpu/kernels/stages.h"

#include <atomic>
#include <thread>

#include "base/memory.h"
#include "base/refusal.h"

namespace flatgrad::kernels {
namespace {

// Reads of a counter, at under 1 ns each.
constexpr int kPollsBeforeHelping = 1000;
constexpr int kPollsBeforeYielding = 50'000;

struct alignas(kAlignmentBytes) Counter {
  std::atomic<int64_t> value = 0;
};

// The acquire pairs with the release that counts a finished part.
bool Reaches(const Counter& counter, int64_t target, int polls) {
  while (counter.value.load(std::memory_order_acquire) < target) {
    if (--polls == 0) return false;
  }
  return true;
}

}  // namespace

void ForStages(const Workers& workers, int64_t stages, int64_t parts,
               absl::FunctionRef<void(int64_t, int64_t, std::byte*)> body) {
  FLATGRAD_CHECK(parts <= kMaxStageParts);
  Counter finished;
  Counter next_stage[kMaxStageParts];
  workers.For(parts, [&](int64_t own, std::byte* scratch) {
    const auto try_part = [&](int64_t stage, int64_t part) {
      int64_t untaken = stage;
      if (!next_stage[part].value.compare_exchange_strong(untaken, stage + 1)) return;
      body(stage, part, scratch);
      finished.value.fetch_add(1, std::memory_order_release);
    };
    // A thread waits only for parts that another has begun, so none waits for one that never comes.
    for (int64_t stage = 0; (stage = finished.value / parts) < stages;) {
      const int64_t target = (stage + 1) * parts;
      try_part(stage, own);
      if (Reaches(finished, target, kPollsBeforeHelping)) continue;
      for (int64_t i = 1; i < parts; ++i) try_part(stage, (own + i) % parts);
      while (!Reaches(finished, target, kPollsBeforeYielding)) std::this_thread::yield();
    }
  });
}

}  // namespace flatgrad::kernels
