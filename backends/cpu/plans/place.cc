// Puts the temporary buffers of a scheduled plan in one arena.
#include <map>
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
  int64_t Take(int64_t bytes) {
    const auto fit = by_size_.lower_bound({bytes, 0});
    if (fit != by_size_.end()) {
      const auto [size, offset] = *fit;
      Remove(offset);
      if (size > bytes) Insert(offset + bytes, size - bytes);
      return offset;
    }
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

// The ranges of steps that may be running at one time: a single step, or a whole parallel wave.
std::vector<Range> Moments(const CpuExecutable& plan) {
  std::vector<Range> moments;
  for (const Range wave : plan.waves) {
    const Range steps = plan.StepsOf(wave);
    if (wave.size() > 1) {
      moments.push_back(steps);
    } else {
      for (int step = steps.begin; step < steps.end; ++step) moments.push_back({step, step + 1});
    }
  }
  return moments;
}

struct Life {
  int last_moment = -1;
  int last_readers = 0;  // Steps that read it in its last moment.
  bool holds_bytes = false;
};

std::vector<Life> Lives(const CpuExecutable& plan, const std::vector<Range>& moments) {
  std::vector<Life> lives(plan.buffers.size());
  for (int moment = 0; moment < std::ssize(moments); ++moment) {
    for (int index = moments[moment].begin; index < moments[moment].end; ++index) {
      for (const int buffer : plan.steps[index].writes) lives[buffer].last_moment = moment;
      for (const int buffer : plan.steps[index].reads) {
        Life& life = lives[buffer];
        life.last_readers = life.last_moment == moment ? life.last_readers + 1 : 1;
        life.last_moment = moment;
      }
    }
  }
  return lives;
}

}  // namespace

void Place(CpuExecutable& plan) {
  const std::vector<Range> moments = Moments(plan);
  std::vector<Life> lives = Lives(plan, moments);
  const auto temporary = [&](int buffer) { return plan.buffers[buffer].kind == Buffer::kArena; };
  const auto room = [&](int buffer) {
    return RoundUp(plan.buffers[buffer].bytes, kAlignmentBytes) + kGuardBytes;
  };
  Arena arena;
  for (int moment = 0; moment < std::ssize(moments); ++moment) {
    const auto steps =
        absl::MakeSpan(plan.steps).subspan(moments[moment].begin, moments[moment].size());
    for (Step& step : steps) {
      std::erase_if(step.in_place, [&](const std::pair<int, int>& pair) {
        const Life& read = lives[pair.second];
        return !temporary(pair.first) || !temporary(pair.second) || read.last_moment != moment ||
               read.last_readers != 1;
      });
      for (const auto& [written, read] : step.in_place) {
        plan.buffers[written].place = plan.buffers[read].place;
        std::swap(lives[written].holds_bytes, lives[read].holds_bytes);
      }
      for (const int buffer : step.writes) {
        if (!temporary(buffer) || std::exchange(lives[buffer].holds_bytes, true)) continue;
        plan.buffers[buffer].place = arena.Take(room(buffer));
      }
    }
    for (const Step& step : steps) {
      for (const BufferIds* uses : {&step.reads, &step.writes}) {
        for (const int buffer : *uses) {
          if (lives[buffer].last_moment != moment ||
              !std::exchange(lives[buffer].holds_bytes, false))
            continue;
          arena.Give(plan.buffers[buffer].place, room(buffer));
        }
      }
    }
  }
  plan.arena_bytes = arena.top();
}

}  // namespace flatgrad::cpu
