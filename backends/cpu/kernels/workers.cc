#include "backends/cpu/kernels/workers.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cpu/kernels/loop_meter.h"
#include "base/memory.h"
#include "base/team.h"

namespace flatgrad::kernels {
namespace {

using runtime::Team;

thread_local LoopMeter* meter = nullptr;

void RunMetered(int64_t parts, absl::FunctionRef<void(int64_t, std::byte*)> body,
                std::byte* scratch) {
  LoopMeter::Loop loop{NowNs(), std::vector<int64_t>(parts)};
  for (int64_t part = 0, end_ns = loop.start_ns; part < parts; ++part) {
    body(part, scratch);
    const int64_t start_ns = std::exchange(end_ns, NowNs());
    loop.parts_ns[part] = end_ns - start_ns;
  }
  meter->loops.push_back(std::move(loop));
}

}  // namespace

int64_t NowNs() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

LoopMeter::LoopMeter() { meter = this; }
LoopMeter::~LoopMeter() { meter = nullptr; }

void Workers::For(int64_t parts, absl::FunctionRef<void(int64_t, std::byte*)> body) const {
  if (threads_ == 1 || parts <= 1) {
    std::byte* scratch = threads_ == 1 ? scratch_ : scratch_ + Team::seat() * scratch_bytes_;
    for (int64_t part = 0; part < parts; ++part) body(part, scratch);
    return;
  }
  if (meter != nullptr) return RunMetered(parts, body, scratch_);
  Team::With(threads_,
             [&](Team& team) { team.Share(threads_, parts, body, scratch_, scratch_bytes_); });
}

void Workers::ForRanges(int64_t count, int64_t grain,
                        absl::FunctionRef<void(int64_t, int64_t, std::byte*)> body) const {
  For(DivideRoundingUp(count, grain), [&](int64_t part, std::byte* scratch) {
    body(part * grain, std::min(count, (part + 1) * grain), scratch);
  });
}

}  // namespace flatgrad::kernels
