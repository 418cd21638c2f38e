#include <algorithm>
#include <chrono>
#include <cmath>

#include "absl/strings/str_format.h"
#include "cli/verbs.h"

namespace flatgrad::cli {
namespace {

using Clock = std::chrono::steady_clock;

// Shorter calls are timed in groups, so that reading the clock (some 25 ns) stays under 1%.
constexpr double kShortestSampleMs = 0.003;
constexpr double kLongestWarmUpMs = 200;

struct Timing {
  double median_ms = 0;
  double fastest_ms = 0;
  int64_t calls = 0;
};

double MillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Calls in groups of `group` until `duration_ms` has passed, and at least once.
Timing TimeCalls(api::Computation& computation, int64_t group, double duration_ms) {
  std::vector<float> samples;
  const Clock::time_point start = Clock::now();
  for (double elapsed_ms = 0; samples.empty() || elapsed_ms < duration_ms;) {
    computation.Run(group);
    const double before_ms = std::exchange(elapsed_ms, MillisecondsSince(start));
    samples.push_back(static_cast<float>((elapsed_ms - before_ms) / static_cast<double>(group)));
  }
  std::ranges::sort(samples);
  const size_t count = samples.size();
  return {.median_ms = (samples[(count - 1) / 2] + samples[count / 2]) / 2,
          .fastest_ms = samples.front(),
          .calls = std::ssize(samples) * group};
}

Timing Measure(api::Computation& computation, double duration_ms) {
  const Timing warm_up = TimeCalls(computation, 1, std::min(duration_ms / 5, kLongestWarmUpMs));
  const double group = std::ceil(kShortestSampleMs / std::max(warm_up.median_ms, 1e-5));
  return TimeCalls(computation, static_cast<int64_t>(group), duration_ms);
}

}  // namespace

ExitStatus Bench(const api::Invocation& invocation) {
  const api::CommandOptions options = invocation.own();
  const Clock::time_point start = Clock::now();
  api::Computation computation(invocation);
  const double first_result_ms = MillisecondsSince(start);
  const Timing timing = Measure(computation, 1000 * options.seconds);
  const std::string program = computation.Program();
  const std::string profile = computation.Profile();
  if (options.json) {
    Print(
        absl::StrFormat("{\"median_ms\": %.6g, \"first_result_ms\": %.6g, \"calls\": %d, "
                        "\"fastest_ms\": %.6g%s%s}\n",
                        timing.median_ms, first_result_ms, timing.calls, timing.fastest_ms,
                        options.profile ? ", \"profile\": " + profile : "",
                        options.program ? ", \"program\": " + program : ""));
  } else {
    Print(program + profile);
    Print(absl::StrFormat(
        "median        %.4g ms over %s calls\nfastest       %.4g ms\n"
        "first result  %.1f ms, with reading and compiling\n",
        timing.median_ms, api::WithCommas(timing.calls), timing.fastest_ms, first_result_ms));
  }
  return kDone;
}

}  // namespace flatgrad::cli
