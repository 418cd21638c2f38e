// Times an executable's steps, and finds its critical path.
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <array>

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
constexpr int kMeteredRuns = 3;          // Their median is not upset by an interrupt.

StepProfile DescribeStep(const Step& step) {
  StepProfile profile{.flops = step.flops, .bytes = step.bytes};
  absl::flat_hash_set<int> seen = {-1};
  const auto note = [&](int node) {
    if (seen.insert(node).second) profile.nodes.push_back(node);
  };
  note(step.origin);
  std::ranges::for_each(step.region.origins, note);
  const auto fused = static_cast<double>(step.region.origins.size());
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

// How long a step took on one thread, and would take if its loops had all the threads that it may
// use: as long as their longest parts, or as one thread's share if that is longer.
struct Span {
  int64_t work_ns;
  int64_t path_ns;
};

Span SpanOf(const Step& step, const StepTime& time, const kernels::LoopMeter& meter) {
  using Loop = kernels::LoopMeter::Loop;
  // The loops in a step that has no kernel are those of the plans that it runs.
  const int64_t most = step.threads > 1 ? step.threads : INT64_MAX;
  Span span = {Length(time), Length(time)};
  for (auto loop = std::ranges::lower_bound(meter.loops, time.start_ns, {}, &Loop::start_ns);
       loop != meter.loops.end() && loop->end_ns <= time.end_ns; ++loop) {
    const int64_t whole_ns = loop->end_ns - loop->start_ns;
    span.path_ns -= whole_ns - std::max(loop->longest_part_ns, whole_ns / most);
  }
  return span;
}

// Follows the order that a run keeps: within tasks, among the caller's, and from each to those that
// wait for it.
void FindCriticalPath(const CpuExecutable& plan, std::vector<std::array<Span, kMeteredRuns>> spans,
                      Profile& profile) {
  const auto median = [&](int step, int64_t Span::*length) {
    std::ranges::sort(spans[step], {}, length);
    return static_cast<double>(spans[step][kMeteredRuns / 2].*length);
  };
  std::vector<double> start_ns(plan.tasks.size());
  double caller_ns = 0;
  for (size_t index = 0; index < plan.tasks.size(); ++index) {
    const Task& task = plan.tasks[index];
    double end_ns = std::max(start_ns[index], task.on_caller() ? caller_ns : 0);
    for (int step = task.steps.begin; step < task.steps.end; ++step) {
      profile.work_ns += median(step, &Span::work_ns);
      end_ns += median(step, &Span::path_ns);
    }
    if (task.on_caller()) caller_ns = end_ns;
    for (const int follower : task.followers)
      start_ns[follower] = std::max(start_ns[follower], end_ns);
    profile.critical_path_ns = std::max(profile.critical_path_ns, end_ns);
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
  const int threads = runtime::ArenaThreads();
  std::vector<std::array<Span, kMeteredRuns>> spans(steps.size());
  tbb::task_arena(threads, threads).execute([&] {
    kernels::LoopMeter meter;
    for (int round = 0; round < kMeteredRuns; ++round) {
      meter.loops.clear();
      const Times times = run();
      for (size_t step = 0; step < steps.size(); ++step)
        spans[step][round] = SpanOf(steps[step], times[step], meter);
    }
  });
  FindCriticalPath(*this, std::move(spans), profile);
  return profile;
}

}  // namespace flatgrad::cpu
