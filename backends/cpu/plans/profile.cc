// Times an executable's steps, and finds its critical path.
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <array>
#include <numeric>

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

// What a step took on one thread: outside its loops, and in each part of each.
struct Sample {
  int64_t serial_ns;
  std::vector<std::vector<int64_t>> loops;
};
using Samples = std::array<Sample, 3>;  // From as many runs.

Sample TakeSample(const StepTime& time, kernels::LoopMeter& meter) {
  using Loop = kernels::LoopMeter::Loop;
  Sample sample = {Length(time)};
  for (auto loop = std::ranges::lower_bound(meter.loops, time.start_ns, {}, &Loop::start_ns);
       loop != meter.loops.end() && loop->start_ns < time.end_ns; ++loop) {
    sample.serial_ns -= std::reduce(loop->parts_ns.begin(), loop->parts_ns.end());
    sample.loops.push_back(std::move(loop->parts_ns));
  }
  return sample;
}

int64_t Median(int64_t a, int64_t b, int64_t c) {
  return std::clamp(c, std::min(a, b), std::max(a, b));
}

struct Span {
  double work_ns;
  double path_ns;
};

// With all the threads that a step may use, a loop takes as long as its longest part, or as one
// thread's share if that is longer. Each part counts with its own median, since in every run an
// interrupt lengthens one or another.
Span SpanOf(const Step& step, const Samples& samples) {
  const auto& [a, b, c] = samples;
  const auto serial_ns = static_cast<double>(Median(a.serial_ns, b.serial_ns, c.serial_ns));
  Span span = {serial_ns, serial_ns};
  // The loops in a step that does not split are those of the plans that it runs.
  const int64_t threads = step.threads > 1 ? step.threads : INT32_MAX;
  for (size_t loop = 0; loop < a.loops.size(); ++loop) {
    const std::vector<int64_t>& first = a.loops[loop];
    // A user's op may make a plan go another way each time.
    const auto same = [&](const Sample& other) -> const std::vector<int64_t>& {
      return loop < other.loops.size() && other.loops[loop].size() == first.size()
                 ? other.loops[loop]
                 : first;
    };
    int64_t whole_ns = 0;
    int64_t longest_ns = 0;
    for (size_t part = 0; part < first.size(); ++part) {
      const int64_t part_ns = Median(first[part], same(b)[part], same(c)[part]);
      whole_ns += part_ns;
      longest_ns = std::max(longest_ns, part_ns);
    }
    span.work_ns += static_cast<double>(whole_ns);
    span.path_ns += static_cast<double>(std::max(longest_ns, DivideRoundingUp(whole_ns, threads)));
  }
  return span;
}

// Follows the order that a run keeps: within tasks, among the caller's, and from each to those that
// wait for it.
void FindCriticalPath(const CpuExecutable& plan, const std::vector<Samples>& samples,
                      Profile& profile) {
  std::vector<double> start_ns(plan.tasks.size());
  double caller_ns = 0;
  for (size_t index = 0; index < plan.tasks.size(); ++index) {
    const Task& task = plan.tasks[index];
    double end_ns = std::max(start_ns[index], task.on_caller() ? caller_ns : 0);
    for (int step = task.steps.begin; step < task.steps.end; ++step) {
      const Span span = SpanOf(plan.steps[step], samples[step]);
      profile.work_ns += span.work_ns;
      end_ns += span.path_ns;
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
  std::vector<Samples> samples(steps.size());
  tbb::task_arena(threads, threads).execute([&] {
    kernels::LoopMeter meter;
    for (size_t round = 0; round < samples[0].size(); ++round) {
      meter.loops.clear();
      const Times times = run();
      for (size_t step = 0; step < steps.size(); ++step)
        samples[step][round] = TakeSample(times[step], meter);
    }
  });
  FindCriticalPath(*this, samples, profile);
  return profile;
}

}  // namespace flatgrad::cpu
