#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>

#include "absl/strings/str_format.h"
#include "cli/console.h"
#include "cli/files.h"
#include "cli/profile_report.h"
#include "cli/request_flags.h"
#include "cli/verbs.h"
#include "io/files/text.h"

namespace flatgrad::cli {
namespace {

using Clock = std::chrono::steady_clock;

// Shorter calls are timed in groups, so that reading the clock (some 25 ns) stays under 1%.
constexpr double kShortestSampleMs = 0.003;
constexpr double kLongestWarmUpMs = 200;

struct Options {
  RequestFlags request;
  bool gradients = false;
  bool json = false;
  bool profile = false;
  std::optional<double> seconds;
};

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

// Writes the trace, and returns the table or the JSON field, as far as they were asked for.
std::string Profile(const Options& options, const runtime::BoundRequest& bound) {
  if (!options.profile && options.request.written.empty()) return "";
  const runtime::Session& session = bound.session();
  const runtime::Profile profile = runtime::ProfilePlan(
      *OrRefuse(session.PlanFor(bound.inputs())), bound.inputs(), options.seconds.value_or(1));
  if (!options.request.written.empty())
    SaveText(ProfileTrace(session.graph(), profile), options.request.written);
  if (!options.profile) return "";
  return options.json ? ", \"profile\": " + ProfileJson(session.graph(), profile)
                      : ProfileTable(session.graph(), profile);
}

ExitStatus Bench(const Options& options) {
  const RequestFlags& request = options.request;
  const Clock::time_point start = Clock::now();
  runtime::BoundRequest bound =
      request.Run(options.gradients ? request.Gradients() : request.Values());
  const double first_result_ms = MillisecondsSince(start);
  const Timing timing =
      About(request.model.path, [&] { return Measure(bound, 1000 * options.seconds.value_or(1)); });
  const std::string profile = About(request.model.path, [&] { return Profile(options, bound); });
  if (options.json) {
    Print(absl::StrFormat(
        "{\"median_ms\": %.6g, \"first_result_ms\": %.6g, \"calls\": %d, \"fastest_ms\": %.6g%s}\n",
        timing.median_ms, first_result_ms, timing.calls, timing.fastest_ms, profile));
  } else {
    Print(profile);
    Print(absl::StrFormat(
        "median        %.4g ms over %s calls\nfastest       %.4g ms\n"
        "first result  %.1f ms, with reading and compiling\n",
        timing.median_ms, WithCommas(timing.calls), timing.fastest_ms, first_result_ms));
  }
  return kDone;
}

}  // namespace

Action DefineBench(Flags& flags) {
  const auto options = std::make_shared<Options>();
  options->request.Declare(flags);
  flags.Number("--seconds", 0, 600, options->seconds, "How long to keep calling (default: 1)");
  flags.Switch("--json", options->json, "Print median_ms, first_result_ms and calls as JSON");
  flags.Switch("--profile", options->profile, "Also time each step, under the names of its nodes");
  flags.Text("--trace", "FILE", options->request.written,
             "Write one call's steps as JSON for Perfetto");
  flags.Switch("--grad", options->gradients, "Time the loss with its gradients");
  options->request.DeclareGradients(flags);
  options->request.DeclareProducts(flags);
  for (const char* name :
       {"--loss", "--attach", "--train", "--freeze", "--upstream", "--wrt", "--jvp", "--hvp"}) {
    flags.Needs(name, "--grad");
  }
  flags.Examples(R"(
  flatgrad bench model.onnx -i inputs.npz
  flatgrad bench model.onnx -i inputs.npz --grad --loss loss --threads 1 --json
  flatgrad bench model.onnx -i inputs.npz --profile --trace trace.json)");
  return [options] { return Bench(*options); };
}

}  // namespace flatgrad::cli
