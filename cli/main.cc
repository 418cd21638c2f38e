#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include "flatgrad/cli/console.h"
#include "flatgrad/cli/verbs.h"
#include "flatgrad/graph/refusal.h"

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

absl::StatusOr<ExitStatus> Perform(const Invocation& invocation) {
  const auto work = [&] { return Guarded(invocation.action); };
  if (invocation.threads == 0) return work();
  // An arena alone gets no more threads than there are cores.
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, invocation.threads);
  return tbb::task_arena(static_cast<int>(invocation.threads)).execute(work);
}

ExitStatus Main(int argc, const char* const* argv) {
  IgnoreWriteSignals();
  const absl::StatusOr<ExitStatus> status =
      Guarded([&] { return OrRefuse(Perform(ParseCommandLine(kVerbs, argc, argv))); });
  if (!status.ok()) ReportError(status.status());
  return status.value_or(kBadInput);
}

}  // namespace
}  // namespace flatgrad::cli

int main(int argc, char** argv) { return flatgrad::cli::Main(argc, argv); }
