// Times each launch of a plan by itself, between two events of the GPU.
#include <algorithm>
#include <chrono>

#include "absl/container/flat_hash_set.h"
#include "backends/cuda/plans/execution.h"

namespace flatgrad::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMostRuns = 200;

// The nanoseconds of each launch.
std::vector<double> TimeRun(const GpuExecutable& plan, GpuExecution& execution) {
  CUstream queue = plan.settings.gpu->Stream();
  std::vector<Event> events = {Record(queue, /*timed=*/true)};
  for (const Launch& launch : plan.launches) {
    if (std::holds_alternative<HostCall>(plan.FirstStep(launch).work)) {
      execution.RunOnHost(launch, {});
    } else {
      execution.Enqueue(launch, queue);
    }
    events.push_back(Record(queue, /*timed=*/true));
  }
  execution.Wait();
  std::vector<double> times;
  for (size_t index = 1; index < events.size(); ++index) {
    float ms = 0;
    Must(Driver().cuEventElapsedTime(&ms, events[index - 1].get(), events[index].get()),
         "it timed a step");
    times.push_back(1e6 * ms);
  }
  return times;
}

runtime::StepProfile Describe(const GpuExecutable& plan, const Launch& launch) {
  runtime::StepProfile profile;
  absl::flat_hash_set<int> seen;
  int count = 0;
  plan.ForEachStep(launch, [&](int index) {
    const Step& step = plan.list.steps[index];
    for (const int node : step.nodes) {
      if (seen.insert(node).second) profile.nodes.push_back(node);
    }
    profile.flops += step.flops;
    profile.bytes += step.bytes;
    ++count;
  });
  profile.work = plan.FirstStep(launch).label;
  if (count > 1) absl::StrAppend(&profile.work, " and ", count - 1, " more");
  return profile;
}

}  // namespace

runtime::Profile GpuExecutable::Measure(const ops::Buffers& given, double seconds) const {
  const Gpu::Scope scope(*settings.gpu);
  runtime::Workspace workspace;
  GpuExecution execution(*this);
  execution.Bind(given, workspace);
  std::vector<std::vector<double>> runs;
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  while (runs.empty() || (runs.size() < kMostRuns && Clock::now() < end))
    runs.push_back(TimeRun(*this, execution));

  runtime::Profile profile = {.working_bytes = arena_bytes};
  std::vector<double> ends_ns;
  double host_end_ns = 0;  // All launches wait for the latest step on the host, and that for all.
  for (size_t index = 0; index < launches.size(); ++index) {
    std::vector<double> times;
    times.reserve(runs.size());
    for (const std::vector<double>& run : runs) times.push_back(run[index]);
    std::ranges::sort(times);
    const Launch& launch = launches[index];
    const bool is_on_host = std::holds_alternative<HostCall>(FirstStep(launch).work);
    double start_ns = is_on_host ? profile.critical_path_ns : host_end_ns;
    for (const int source : launch.after) start_ns = std::max(start_ns, ends_ns[source]);

    runtime::StepProfile& step = profile.steps.emplace_back(Describe(*this, launch));
    step.median_ns = times[times.size() / 2];
    const double end_ns = ends_ns.emplace_back(start_ns + step.median_ns);
    step.time = {static_cast<int64_t>(start_ns), static_cast<int64_t>(end_ns), launch.stream};
    if (is_on_host) host_end_ns = end_ns;
    profile.work_ns += step.median_ns;
    profile.critical_path_ns = std::max(profile.critical_path_ns, end_ns);
  }
  return profile;
}

}  // namespace flatgrad::cuda
