// The verb bench: the time of a call and of each of its steps, as text, as JSON and as a trace.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "api/command/listing.h"
#include "api/command/verb_job.h"
#include "graph/origin.h"
#include "io/files/json.h"
#include "io/files/text.h"
#include "runtime/compile/profile.h"

namespace flatgrad::api {
namespace {

using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;
using runtime::Profile;
using runtime::StepProfile;

// Shorter calls are timed in groups, so that reading the clock (some 25 ns) stays under 1%.
constexpr double kShortestSampleMs = 0.003;
constexpr double kLongestWarmUpMs = 200;
constexpr size_t kMaxRows = 200;  // Of the table of steps.

struct Timing {
  double median_ms = 0;
  double fastest_ms = 0;
  int64_t calls = 0;
};

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Calls in groups of `group` until `duration_ms` has passed, and at least once.
Timing TimeCalls(runtime::BoundRequest& bound, int64_t group, double duration_ms) {
  std::vector<float> samples;
  const Clock::time_point start = Clock::now();
  for (double elapsed_ms = 0; samples.empty() || elapsed_ms < duration_ms;) {
    for (int64_t call = 0; call < group; ++call) bound.Run();
    const double before_ms = std::exchange(elapsed_ms, MillisecondsSince(start));
    samples.push_back(static_cast<float>((elapsed_ms - before_ms) / static_cast<double>(group)));
  }
  std::ranges::sort(samples);
  const size_t count = samples.size();
  return {.median_ms = (samples[(count - 1) / 2] + samples[count / 2]) / 2,
          .fastest_ms = samples.front(),
          .calls = std::ssize(samples) * group};
}

Timing Measure(runtime::BoundRequest& bound, double duration_ms) {
  const Timing warm_up = TimeCalls(bound, 1, std::min(duration_ms / 5, kLongestWarmUpMs));
  const double group = std::ceil(kShortestSampleMs / std::max(warm_up.median_ms, 1e-5));
  return TimeCalls(bound, static_cast<int64_t>(group), duration_ms);
}

std::string NameOf(const Node& node) {
  return absl::StrCat(Printable(node.name), " (", Printable(node.op),
                      node.origin ? InWords(*node.origin) : "", ")");
}

std::string NameOf(const Graph& graph, const StepProfile& step) {
  if (step.nodes.empty()) return "(copy of a result)";
  return absl::StrCat(
      NameOf(graph.nodes[step.nodes[0]]),
      step.nodes.size() > 1 ? absl::StrCat(" and ", step.nodes.size() - 1, " more") : "");
}

double PerNs(double amount, const StepProfile& step) {
  return amount / std::max(step.median_ns, 1.0);
}

double Parallelism(const Profile& profile) {
  return profile.critical_path_ns > 0 ? profile.work_ns / profile.critical_path_ns : 1;
}

Json JsonOf(const Graph& graph, const StepProfile& step) {
  Json nodes = Json::array();
  for (const int node : step.nodes) {
    nodes.push_back({{"node", graph.nodes[node].name}, {"op", graph.nodes[node].op}});
    const Origin* origin = graph.nodes[node].origin.get();
    if (origin != nullptr && !origin->source.empty()) nodes.back()["source"] = origin->source;
    if (origin != nullptr && !origin->module.empty()) nodes.back()["module"] = origin->module;
  }
  return {{"work", step.work},
          {"median_us", step.median_ns / 1e3},
          {"gflop_per_s", PerNs(step.flops, step)},
          {"gb_per_s", PerNs(static_cast<double>(step.bytes), step)},
          {"nodes", std::move(nodes)}};
}

// The steps in order, with the briefest left out if there are more than a screen or two.
std::string ProfileTable(const Graph& graph, const Profile& profile) {
  std::vector<size_t> shown(profile.steps.size());
  double total_ns = 0;
  for (size_t index = 0; index < shown.size(); ++index) {
    shown[index] = index;
    total_ns += profile.steps[index].median_ns;
  }
  std::ranges::sort(
      shown, {}, [&](size_t index) { return std::pair(-profile.steps[index].median_ns, index); });
  shown.resize(std::min(shown.size(), kMaxRows));
  std::ranges::sort(shown);

  std::string text = absl::StrFormat("%5s %10s %6s %8s %7s  %-46s %s\n", "step", "us", "share",
                                     "GFLOP/s", "GB/s", "work", "nodes");
  for (const size_t index : shown) {
    const StepProfile& step = profile.steps[index];
    absl::StrAppendFormat(&text, "%5d %10.2f %5.1f%% %8.1f %7.1f  %-46s %s\n", index,
                          step.median_ns / 1e3, 100 * step.median_ns / std::max(total_ns, 1.0),
                          PerNs(step.flops, step), PerNs(static_cast<double>(step.bytes), step),
                          step.work, NameOf(graph, step));
  }
  if (shown.size() < profile.steps.size()) {
    absl::StrAppend(&text, "... and ", profile.steps.size() - shown.size(),
                    " briefer steps, which --json lists\n");
  }
  absl::StrAppendFormat(&text,
                        "\nwork          %.4g ms on one thread\n"
                        "critical path %.4g ms, so the plan could use %.1f cores\n"
                        "memory        %.1f MiB for intermediate values and scratch\n",
                        profile.work_ns / 1e6, profile.critical_path_ns / 1e6, Parallelism(profile),
                        static_cast<double>(profile.working_bytes) / (1 << 20));
  return text;
}

std::string ProfileJson(const Graph& graph, const Profile& profile) {
  Json steps = Json::array();
  for (const StepProfile& step : profile.steps) steps.push_back(JsonOf(graph, step));
  return JsonText(Json{{"work_ms", profile.work_ns / 1e6},
                       {"critical_path_ms", profile.critical_path_ns / 1e6},
                       {"parallelism", Parallelism(profile)},
                       {"working_bytes", profile.working_bytes},
                       {"steps", std::move(steps)}});
}

// In the Trace Event format, which Perfetto opens.
std::string ProfileTrace(const Graph& graph, const Profile& profile) {
  Json events = Json::array();
  for (const StepProfile& step : profile.steps) {
    events.push_back({{"name", NameOf(graph, step)},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", step.time.thread + 1},
                      {"ts", static_cast<double>(step.time.start_ns) / 1e3},
                      {"dur", static_cast<double>(step.time.end_ns - step.time.start_ns) / 1e3},
                      {"args", JsonOf(graph, step)}});
  }
  return JsonText(Json{{"traceEvents", std::move(events)}, {"displayTimeUnit", "ns"}});
}

}  // namespace

std::string BenchModel(const Invocation& invocation) {
  const Clock::time_point start = Clock::now();
  VerbJob job(invocation);
  const CommandOptions& own = job.settings.command;
  runtime::BoundRequest bound =
      job.RunOnce(job.StartAsking().Request(own.gradients ? job.derivative : kRun));
  const double first_result_ms = MillisecondsSince(start);
  return job.OnModel([&] {
    const Timing timing = Measure(bound, 1000 * own.seconds);
    const runtime::Session& session = bound.session();
    std::string details;
    if (own.program) {
      const std::string program = session.Listing(bound.inputs());
      details = own.json ? ", \"program\": " + JsonText(Json(program)) : program + "\n";
    }
    if (own.profile || !own.written.empty()) {
      const Graph& graph = session.graph();
      const Profile profile = session.Measure(bound.inputs(), own.seconds);
      if (!own.written.empty()) SaveText(ProfileTrace(graph, profile), own.written);
      if (own.profile && own.json) details += ", \"profile\": " + ProfileJson(graph, profile);
      if (own.profile && !own.json) details += ProfileTable(graph, profile);
    }
    if (own.json) {
      return absl::StrFormat(
          "{\"median_ms\": %.6g, \"first_result_ms\": %.6g, \"calls\": %d, \"fastest_ms\": "
          "%.6g%s}\n",
          timing.median_ms, first_result_ms, timing.calls, timing.fastest_ms, details);
    }
    return absl::StrFormat(
        "%smedian        %.4g ms over %s calls\nfastest       %.4g ms\n"
        "first result  %.1f ms, with reading and compiling\n",
        details, timing.median_ms, WithCommas(timing.calls), timing.fastest_ms, first_result_ms);
  });
}

}  // namespace flatgrad::api
