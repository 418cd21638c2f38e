#include <fcntl.h>

#include "cli/command_line.h"
#include "cli/out_of_memory.h"
#include "hwy/targets.h"

namespace flatgrad::cli {
namespace {

// Otherwise the first file to be opened would take a closed stream's number, and what is printed.
void FillClosedStreams() {
  for (int stream = 0; stream < 3; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

ExitStatus Main(int argc, const char* const* argv) {
  FillClosedStreams();
  IgnoreWriteSignals();
  ReportUncaughtShortages();
  ExitStatus outcome = kDone;
  const absl::Status status = api::Attempt([&] {
    api::Invocation invocation{.warn = Warn};
    const Action action = ParseCommandLine(argc, argv, invocation);
    if (action == nullptr) return;
    if (!invocation.own().avx512) hwy::DisableTargets(HWY_AVX3 | HWY_AVX3_DL);
    invocation.Perform([&] { outcome = action(invocation); });
  });
  if (!status.ok()) ReportError(status);
  return status.ok() ? outcome : kBadInput;
}

}  // namespace
}  // namespace flatgrad::cli

int main(int argc, char** argv) { return flatgrad::cli::Main(argc, argv); }
