// Puts the temporary buffers of a scheduled plan in one arena.
#include <algorithm>
#include <map>

#include "backends/cuda/plans/passes.h"
#include "base/joined.h"
#include "base/memory.h"
#include "runtime/compile/gaps.h"

namespace flatgrad::cuda {
namespace {

constexpr int64_t kAlignment = 256;  // As cuBLASLt wants its workspace.
constexpr int kRestingLaunches = 8;
// A step on more than this keeps the GPU busy by itself.
constexpr int64_t kMostRestingBytes = 32 << 20;

class Placer {
 public:
  Placer(GpuExecutable& plan, int rest)
      : plan_(plan), buffers_(plan.list.buffers), users_(buffers_.size()) {
    std::vector<int> segment_end_of(plan.list.steps.size());
    for (const Segment& segment : plan.segments) {
      for (int index = segment.begin;
           index < (segment.host_launch ? *segment.host_launch + 1 : segment.end); ++index) {
        plan.ForEachStep(plan.launches[index], [&](int step) {
          segment_end_of[step] = segment.end - 1;
          for (const Touch& touch : plan.list.steps[step].touches())
            users_[touch.place.buffer].push_back(index);
        });
      }
    }
    std::vector<int> kept_until(buffers_.size());
    for (const Check& check : plan.list.checks) {
      for (const auto& [place, type] : check.evidence) {
        kept_until[place.buffer] = std::max(kept_until[place.buffer], segment_end_of[check.step]);
      }
    }
    for (int buffer = 0; buffer < std::ssize(buffers_); ++buffer) {
      if (buffers_[buffer].kind != Buffer::kArena || users_[buffer].empty()) continue;
      SortDistinct(users_[buffer]);
      const int last =
          users_[buffer].back() + (buffers_[buffer].bytes <= kMostRestingBytes ? rest : 0);
      // What is freed after a launch comes after what is placed for it.
      moves_.emplace_back(users_[buffer].front(), /*frees=*/false, buffer);
      moves_.emplace_back(std::max(last, kept_until[buffer]), /*frees=*/true, buffer);
    }
    std::ranges::sort(moves_);
  }

  void Run() {
    for (const auto& [launch, frees, id] : moves_) {
      Buffer& buffer = buffers_[id];
      const int64_t bytes = RoundUp(std::max<int64_t>(buffer.bytes, 1), kAlignment);
      if (frees) {
        arena_.Give(buffer.place, bytes);
      } else {
        buffer.place = arena_.Take(bytes);
        FollowTenants(id, buffer.place + bytes);
      }
    }
    plan_.arena_bytes = arena_.top();
  }

 private:
  // Each launch that writes the buffer follows all who used those that had its bytes before.
  void FollowTenants(int id, int64_t end) {
    std::vector<int> earlier;
    for (const int tenant : tenants_.MoveIn(id, buffers_[id].place, end)) {
      earlier.insert(earlier.end(), users_[tenant].begin(), users_[tenant].end());
    }
    if (earlier.empty()) return;
    SortDistinct(earlier);
    for (const int user : users_[id]) {
      Launch& launch = plan_.launches[user];
      if (!FollowsAUser(launch, id))
        launch.after.insert(launch.after.end(), earlier.begin(), earlier.end());
    }
  }

  bool FollowsAUser(const Launch& launch, int buffer) const {
    return std::ranges::any_of(
        launch.after, [&](int other) { return std::ranges::binary_search(users_[buffer], other); });
  }

  GpuExecutable& plan_;
  std::vector<Buffer>& buffers_;
  std::vector<std::vector<int>> users_;  // The launches, for each buffer.
  std::vector<std::tuple<int, bool, int>> moves_;
  runtime::Gaps arena_;
  runtime::Tenants tenants_;
};

}  // namespace

void PlaceBuffers(GpuExecutable& plan, runtime::Aim aim) {
  Placer(plan, aim == runtime::Aim::kLeastTime ? kRestingLaunches : 0).Run();
  plan.largest_origin = std::ranges::max(plan.list.buffers, {}, [](const Buffer& buffer) {
                          return buffer.origin < 0 ? -1 : buffer.bytes;
                        }).origin;
}

}  // namespace flatgrad::cuda
