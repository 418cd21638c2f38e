// Lays a segment's launches on streams. A captured graph keeps only the order that results, so a
// launch goes behind one that it follows anyway, or else behind the oldest.
#include <algorithm>
#include <array>

#include "backends/cuda/plans/passes.h"
#include "base/joined.h"

namespace flatgrad::cuda {
namespace {

// For each stream, the latest of its launches that is known to have ended.
using Clock = std::array<int, kStreams>;

void Advance(Clock& clock, const Clock& other) {
  std::ranges::transform(clock, other, clock.begin(), [](int a, int b) { return std::max(a, b); });
}

void AssignSegment(std::vector<Launch>& launches, const Segment& segment) {
  Clock nothing;
  nothing.fill(-1);
  Clock tails = nothing;
  std::vector<Clock> clocks(segment.end - segment.begin);
  const auto clock_of = [&](int launch) -> const Clock& {
    return launch < segment.begin ? nothing : clocks[launch - segment.begin];
  };
  for (int index = segment.begin; index < segment.end; ++index) {
    Launch& launch = launches[index];
    SortDistinct(launch.after);
    Clock needed = nothing;
    for (const int source : launch.after) Advance(needed, clock_of(source));
    const auto misfit = [&](int stream) {
      const bool is_implied = tails[stream] <= needed[stream];
      return std::pair(!is_implied, is_implied ? -tails[stream] : tails[stream]);
    };
    launch.stream = static_cast<int>(std::ranges::min(Iota(kStreams), {}, misfit));

    Clock clock = clock_of(tails[launch.stream]);
    for (auto source = launch.after.rbegin();
         source != launch.after.rend() && *source >= segment.begin; ++source) {
      if (*source <= clock[launches[*source].stream]) continue;
      launch.waits.push_back(*source);
      launches[*source].is_awaited = true;
      Advance(clock, clock_of(*source));
    }
    clock[launch.stream] = tails[launch.stream] = index;
    clocks[index - segment.begin] = clock;
  }
}

}  // namespace

void AssignStreams(GpuExecutable& plan) {
  for (const Segment& segment : plan.segments) AssignSegment(plan.launches, segment);
}

}  // namespace flatgrad::cuda
