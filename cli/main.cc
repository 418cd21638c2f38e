#include <fcntl.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include "absl/strings/numbers.h"
#include "base/control_groups.h"
#include "base/refusal.h"
#include "base/threads.h"
#include "cli/console.h"
#include "cli/out_of_memory.h"
#include "cli/verbs.h"
#include "hwy/targets.h"

namespace flatgrad::cli {
namespace {

constexpr Verb kVerbs[] = {
    {"run", "Compute a model's outputs, or any value in it", DefineRun},
    {"grad", "Compute gradients, or save the graph that computes them", DefineGrad},
    {"check", "Find the node whose gradient is wrong or not finite", DefineCheck},
    {"train", "Train or fine-tune a model's parameters", DefineTrain},
    {"bench", "Time a model's outputs or gradients", DefineBench},
    {"convert", "Check a model and save it in another format", DefineConvert},
    {"inspect", "Show a model's inputs, outputs, parameters and ops", DefineInspect},
    {"ops", "List the ops, or describe one", DefineOps},
};

// Ranks that mpirun has put on one host share its cores.
int ThreadsOfOneRank() {
  const char* text = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  int ranks = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &ranks) || ranks < 2) {
    return runtime::DefaultThreads();
  }
  const auto cores = static_cast<int>(std::thread::hardware_concurrency());
  return std::clamp(std::min(cores, FindCpuQuota().value_or(cores)) / ranks, 1,
                    runtime::DefaultThreads());
}

// Otherwise the first file to be opened would take a closed stream's number, and what is printed.
void FillClosedStreams() {
  for (int stream = 0; stream < 3; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
}

absl::StatusOr<ExitStatus> Perform(Invocation invocation) {
  if (invocation.no_avx512) hwy::DisableTargets(HWY_AVX3 | HWY_AVX3_DL);
  if (invocation.threads == 0) invocation.threads = ThreadsOfOneRank();
  const auto work = [&] { return Guarded(invocation.action); };
  if (invocation.threads == runtime::ArenaThreads()) return work();
  // An arena alone gets no more threads than there are cores.
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, invocation.threads);
  return tbb::task_arena(static_cast<int>(invocation.threads)).execute(work);
}

ExitStatus Main(int argc, const char* const* argv) {
  FillClosedStreams();
  IgnoreWriteSignals();
  ReportUncaughtShortages();
  const absl::StatusOr<ExitStatus> status =
      Guarded([&] { return OrRefuse(Perform(ParseCommandLine(kVerbs, argc, argv))); });
  if (!status.ok()) ReportError(status.status());
  return status.value_or(kBadInput);
}

}  // namespace
}  // namespace flatgrad::cli

int main(int argc, char** argv) { return flatgrad::cli::Main(argc, argv); }
