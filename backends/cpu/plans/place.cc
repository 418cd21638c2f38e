// Puts the temporary buffers of a scheduled plan in one arena.
#include <algorithm>
#include <optional>
#include <utility>

#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/passes.h"
#include "base/memory.h"
#include "runtime/compile/gaps.h"

namespace flatgrad::cpu {
namespace {

class Placer {
 public:
  explicit Placer(CpuExecutable& plan) : plan_(plan), lives_(plan.buffers.size()) {
    for (const Range wave : plan.waves) {
      for (int task = wave.begin; task < wave.end; ++task) {
        const Range steps = plan.tasks[task].steps;
        for (int step = steps.begin; step < steps.end; ++step) {
          ForEachUse(plan.steps[step], [&](int buffer) {
            Life& life = lives_[buffer];
            if (life.last_task != task) life.shared = life.last_task >= wave.begin;
            life.last_task = task;
            life.last_step = step;
          });
        }
      }
    }
  }

  // What a task frees, it may use again at once, but other tasks only after the wave.
  void Run() {
    for (const Range wave : plan_.waves) {
      for (int task = wave.begin; task < wave.end; ++task) {
        runtime::Gaps own;
        const Range steps = plan_.tasks[task].steps;
        for (int step = steps.begin; step < steps.end; ++step) PlaceStep(step, own);
        freed_.insert(freed_.end(), own.gaps().begin(), own.gaps().end());
      }
      for (const auto& [offset, bytes] : freed_) arena_.Give(offset, bytes);
      freed_.clear();
    }
    plan_.arena_bytes = arena_.top();
  }

 private:
  struct Life {
    int last_step = -1;
    int last_task = -1;
    bool shared = false;  // Several tasks of its last wave use it.
    bool holds_bytes = false;
  };

  template <typename Visit>
  static void ForEachUse(const Step& step, Visit visit) {
    std::ranges::for_each(step.reads, visit);
    std::ranges::for_each(step.writes, visit);
  }

  bool IsTemporary(int buffer) const { return plan_.buffers[buffer].kind == Buffer::kArena; }
  int64_t Room(int buffer) const {
    return RoundUp(plan_.buffers[buffer].bytes, kAlignmentBytes) + kGuardBytes;
  }

  void PlaceStep(int index, runtime::Gaps& own) {
    Step& step = plan_.steps[index];
    std::erase_if(step.in_place, [&](const std::pair<int, int>& pair) {
      const Life& read = lives_[pair.second];
      return !IsTemporary(pair.first) || !IsTemporary(pair.second) || read.last_step != index ||
             read.shared;
    });
    for (const auto& [written, read] : step.in_place) {
      plan_.buffers[written].place = plan_.buffers[read].place;
      std::swap(lives_[written].holds_bytes, lives_[read].holds_bytes);
    }
    for (const int buffer : step.writes) {
      if (!IsTemporary(buffer) || std::exchange(lives_[buffer].holds_bytes, true)) continue;
      const std::optional<int64_t> gap = own.TakeGap(Room(buffer));
      plan_.buffers[buffer].place = gap ? *gap : arena_.Take(Room(buffer));
    }
    ForEachUse(step, [&](int buffer) {
      Life& life = lives_[buffer];
      if (life.last_step != index || !std::exchange(life.holds_bytes, false)) return;
      if (life.shared || index + 1 == plan_.tasks[life.last_task].steps.end) {
        freed_.emplace_back(plan_.buffers[buffer].place, Room(buffer));
      } else {
        own.Give(plan_.buffers[buffer].place, Room(buffer));
      }
    });
  }

  CpuExecutable& plan_;
  std::vector<Life> lives_;  // For each buffer.
  runtime::Gaps arena_;
  std::vector<std::pair<int64_t, int64_t>> freed_;  // In this wave: offsets and bytes.
};

}  // namespace

void Place(CpuExecutable& plan) { Placer(plan).Run(); }

}  // namespace flatgrad::cpu
