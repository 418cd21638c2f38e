// Times an executable's steps, and finds its critical path.
#include <oneapi/tbb/task_arena.h>

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "backends/cpu/kernels/loop_meter.h"
#include "backends/cpu/plans/execution.h"
#include "base/threads.h"

namespace flatgrad::cpu {
namespace {

using runtime::Profile;
using runtime::StepProfile;
using Times = std::vector<StepTime>;  // For each step, in one run.

constexpr size_t kMaxSamples = 1 << 22;  // Of all steps together.
constexpr int kManyThreads = 64;  // Kernels cut their work as finely as they would for these.

StepProfile DescribeStep(const Step& step) {
  StepProfile profile{.flops = step.flops, .bytes = step.bytes};
  absl::flat_hash_set<int> seen = {-1};
  const auto note = [&](int node) {
    if (seen.insert(node).second) profile.nodes.push_back(node);
  };
  note(step.origin);
  int fused = 0;
  for (const Region::Op& op : step.region.ops) {
    if (op.kind == Region::Op::kCompute) note(op.origin);
    if (op.kind == Region::Op::kCompute || op.kind == Region::Op::kReduce) ++fused;
  }
  profile.flops += static_cast<double>(ElementCount(step.region.sizes)) * fused;
  profile.work = step.primitive == nullptr
                     ? absl::StrCat(fused, " fused ", ToString(step.region.sizes))
                     : absl::StrCat(step.primitive->name(), " ", ToString(step.result_shape),
                                    fused > 0 ? absl::StrCat(" + ", fused, " fused") : "");
  return profile;
}

int64_t Length(const StepTime& time) { return time.end_ns - time.start_ns; }

int64_t Start(const Times& run) { return std::ranges::min(run, {}, &StepTime::start_ns).start_ns; }

void TakeMedians(std::vector<Times> runs, Profile& profile) {
  const auto middle = static_cast<ptrdiff_t>(runs.size() / 2);
  std::vector<int64_t> lengths(runs.size());
  for (size_t step = 0; step < profile.steps.size(); ++step) {
    std::ranges::transform(runs, lengths.begin(),
                           [&](const Times& run) { return Length(run[step]); });
    std::ranges::nth_element(lengths, lengths.begin() + middle);
    profile.steps[step].median_ns = static_cast<double>(lengths[middle]);
  }
  std::ranges::nth_element(runs, runs.begin() + middle, {},
                           [](const Times& run) { return run.back().end_ns - run[0].start_ns; });
  const int64_t start = Start(runs[middle]);
  for (size_t step = 0; step < profile.steps.size(); ++step) {
    const StepTime& time = runs[middle][step];
    profile.steps[step].time = {time.start_ns - start, time.end_ns - start, time.thread};
  }
}

// With threads to spare, each of a step's loops would take as long as its longest part.
void FindCriticalPath(const CpuExecutable& plan, const Times& times,
                      const kernels::LoopMeter& meter, Profile& profile) {
  std::vector<int64_t> ready_ns(plan.buffers.size());
  auto loop = meter.loops.begin();
  for (size_t index = 0; index < plan.steps.size(); ++index) {
    const Step& step = plan.steps[index];
    int64_t end_ns = Length(times[index]);
    for (; loop != meter.loops.end() && loop->end_ns <= times[index].end_ns; ++loop) {
      if (loop->start_ns < times[index].start_ns) continue;  // It ran whole tasks.
      end_ns -= loop->end_ns - loop->start_ns - loop->longest_part_ns;
    }
    int64_t start_ns = 0;
    for (const int buffer : step.reads) start_ns = std::max(start_ns, ready_ns[buffer]);
    end_ns += start_ns;
    for (const int buffer : step.writes) ready_ns[buffer] = std::max(ready_ns[buffer], end_ns);
    profile.work_ns += static_cast<double>(Length(times[index]));
    profile.critical_path_ns = std::max(profile.critical_path_ns, static_cast<double>(end_ns));
  }
}

}  // namespace

Profile CpuExecutable::Measure(const ops::Buffers& given, double seconds) const {
  Profile profile{.working_bytes = arena_bytes + runtime::ArenaThreads() * thread_scratch_bytes};
  if (steps.empty()) return profile;
  for (const Step& step : steps) profile.steps.push_back(DescribeStep(step));

  CpuExecution execution(*this);
  runtime::Workspace workspace;
  const auto run = [&] {
    Times times(steps.size());
    execution.Run(given, workspace, {}, times.data());
    return times;
  };
  run();
  std::vector<Times> runs;
  const int64_t end_ns = kernels::NowNs() + static_cast<int64_t>(seconds * 1e9);
  do {
    runs.push_back(run());
  } while (kernels::NowNs() < end_ns && runs.size() * steps.size() < kMaxSamples);
  TakeMedians(std::move(runs), profile);

  // Every slot is kept for callers, so the arena asks for no thread.
  tbb::task_arena(kManyThreads, kManyThreads).execute([&] {
    kernels::LoopMeter meter;
    run();
    meter.loops.clear();
    FindCriticalPath(*this, run(), meter, profile);
  });
  return profile;
}

}  // namespace flatgrad::cpu
