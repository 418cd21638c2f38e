// Puts the temporary buffers of a scheduled plan in one arena.
#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "backends/cpu/plans/guard_zones.h"
#include "backends/cpu/plans/passes.h"
#include "base/free_memory.h"
#include "base/memory.h"
#include "base/refusal.h"

namespace flatgrad::cpu {
namespace {

// Best fit over the free gaps, which merge with their neighbours. The top grows when none fits.
class Arena {
 public:
  std::optional<int64_t> TakeGap(int64_t bytes) {
    const auto fit = by_size_.lower_bound({bytes, 0});
    if (fit == by_size_.end()) return std::nullopt;
    const auto [size, offset] = *fit;
    Remove(offset);
    if (size > bytes) Insert(offset + bytes, size - bytes);
    return offset;
  }

  int64_t Take(int64_t bytes) {
    if (const std::optional<int64_t> gap = TakeGap(bytes)) return *gap;
    int64_t offset = top_;
    if (!gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == top_) {
      offset = gaps_.rbegin()->first;
      Remove(offset);
    }
    top_ = offset + bytes;
    if (top_ > kMaxElements) {
      RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(top_));
    }
    return offset;
  }

  void Give(int64_t offset, int64_t bytes) {
    if (gaps_.contains(offset + bytes)) bytes += Remove(offset + bytes);
    if (const auto after = gaps_.lower_bound(offset); after != gaps_.begin()) {
      const auto [start, size] = *std::prev(after);
      if (start + size == offset) {
        offset = start;
        bytes += Remove(offset);
      }
    }
    Insert(offset, bytes);
  }

  int64_t top() const { return top_; }
  const std::map<int64_t, int64_t>& gaps() const { return gaps_; }

 private:
  void Insert(int64_t offset, int64_t bytes) {
    gaps_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  int64_t Remove(int64_t offset) {
    const int64_t bytes = gaps_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> gaps_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t top_ = 0;
};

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
        Arena own;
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

  void PlaceStep(int index, Arena& own) {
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
  Arena arena_;
  std::vector<std::pair<int64_t, int64_t>> freed_;  // In this wave: offsets and bytes.
};

}  // namespace

void Place(CpuExecutable& plan) { Placer(plan).Run(); }

}  // namespace flatgrad::cpu
