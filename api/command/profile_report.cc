#include "api/command/profile_report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "api/command/listing.h"

namespace flatgrad::api {
namespace {

using Json = nlohmann::ordered_json;
using runtime::Profile;
using runtime::StepProfile;

constexpr size_t kMaxRows = 200;

std::string NameOf(const Node& node) {
  return absl::StrCat(runtime::Printable(node.name), " (", runtime::Printable(node.op), ")");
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
  }
  return {{"work", step.work},
          {"median_us", step.median_ns / 1e3},
          {"gflop_per_s", PerNs(step.flops, step)},
          {"gb_per_s", PerNs(static_cast<double>(step.bytes), step)},
          {"nodes", std::move(nodes)}};
}

std::string Text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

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
  return Text({{"work_ms", profile.work_ns / 1e6},
               {"critical_path_ms", profile.critical_path_ns / 1e6},
               {"parallelism", Parallelism(profile)},
               {"working_bytes", profile.working_bytes},
               {"steps", std::move(steps)}});
}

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
  return Text({{"traceEvents", std::move(events)}, {"displayTimeUnit", "ns"}});
}

std::string ProgramJson(const std::string& listing) { return Text(listing); }

}  // namespace flatgrad::api
