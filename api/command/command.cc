#include <oneapi/tbb/global_control.h>

#include <cstdlib>
#include <thread>

#include "absl/strings/numbers.h"
#include "api/command/verb_job.h"
#include "api/cpp/jobs.h"
#include "api/cpp/saving.h"
#include "api/options/reader.h"
#include "base/control_groups.h"
#include "base/free_memory.h"
#include "base/threads.h"
#include "io/files/input_file.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/values/first_weights.h"

namespace flatgrad::api {
namespace {

// One damaged bit can make a loop endless. A small body takes this many iterations in seconds.
constexpr int64_t kUsualLoopLimit = 2'000'000;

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

}  // namespace

absl::Status Attempt(absl::FunctionRef<void()> work) { return GuardedStatus(work); }

void Fail(const absl::Status& error) { throw Refusal{error}; }

void* AllocateOrThrow(size_t bytes) {
  const auto needed = static_cast<int64_t>(std::clamp<size_t>(bytes, 1, INT64_MAX));
  void* block = HasRoomFor(needed) ? std::malloc(needed) : nullptr;
  if (block == nullptr) throw OutOfMemory(needed);
  return block;
}

CommandOptions Invocation::own() const {
  CommandOptions command;
  ReadOptions(options, takers, {&command});
  return command;
}

void Invocation::Perform(absl::FunctionRef<void()> work) const {
  CallOptions call;
  ReadOptions(options, takers, {&call});
  const int threads = call.threads > 0 ? static_cast<int>(call.threads) : ThreadsOfOneRank();
  if (threads == runtime::ArenaThreads()) return work();
  // An arena alone gets no more threads than there are cores.
  const tbb::global_control limit(tbb::global_control::max_allowed_parallelism, threads);
  absl::Status status;
  runtime::WithThreads(threads, [&] { status = Attempt(work); });
  OrRefuse(status);
}

VerbJob::VerbJob(const Invocation& invocation, bool initializes)
    : Job{.warn = invocation.warn}, settings(invocation.options, invocation.takers) {
  if (!invocation.options.contains("max_iterations")) {
    settings.call.max_iterations = settings.train.max_iterations = kUsualLoopLimit;
  }
  if (invocation.options.contains("jvp")) derivative = kJvp;
  if (invocation.options.contains("hvp")) derivative = kHvp;
  if (settings.command.jacobian) derivative = kJacobian;
  if (settings.command.hessian) derivative = kHessian;
  name = settings.command.model;
  InputFile::AllowThreads();
  if (name.empty()) return;
  Read(name);
  Adapt(settings);
  if (initializes) {
    Initialize(settings.Seed());
  } else if (settings.model.seed) {
    OnModel([&] { InitializeParameters(graph, settings.Seed()); });
  }
}

void VerbJob::CheckSavable() {
  RequireSavable(graph, settings.command.written);
  ClaimOutput(graph, settings.command.written, heritage.path, heritage.files);
}

Asking VerbJob::StartAsking(Feeding feeding) {
  heritage.files.Writes(settings.command.written);
  heritage.files.WritesOver(settings.command.emit, heritage.path);
  return {*this, settings, feeding};
}

runtime::BoundRequest VerbJob::RunOnce(FedRequest fed) const {
  return OnModel([&] {
    runtime::BoundRequest bound(std::move(fed.request), fed.inputs);
    bound.Run();
    return bound;
  });
}

std::string ConvertModel(const Invocation& invocation) {
  VerbJob job(invocation, /*initializes=*/false);
  Graph& graph = job.graph;
  const std::string& path = job.settings.command.written;
  const std::string& kind = job.settings.request.attach;
  Require(kind.empty() || !(NamesWeightsFile(path) || NamesOnnxFile(path) || NamesTfliteFile(path)),
          path, ": such a file does not keep an attached loss. Name a .fg or .json file.");
  ClaimOutput(graph, path, job.heritage.path, job.heritage.files);
  NamedTensors example;
  if (NamesOnnxFile(path) && job.settings.call.inputs.is_given()) {
    std::vector<ValueId> outputs = graph.outputs.empty() ? graph.losses : graph.outputs;
    example = Asking(job, job.settings, Feeding::kEachCall).Feed(outputs);
  }
  job.OnModel([&] {
    runtime::Vocabulary(graph).Check(std::vector<bool>(graph.value_count(), true));
    if (NamesWeightsFile(path) || NamesOnnxFile(path) || !kind.empty()) {
      InitializeParameters(graph, job.settings.Seed());
    }
    if (!kind.empty()) job.AddLoss(kind, job.settings, invocation.options.contains("labels"));
  });
  job.warn(SaveModel(graph, path, job.heritage.files, example));
  return "";
}

std::string EvaluateModel(const Invocation& invocation) {
  VerbJob job(invocation);
  const Scorecard card = EvaluateJob(job, job.settings);
  return job.settings.command.json ? card.json : card.text;
}

CheckReport CheckModel(const Invocation& invocation) {
  VerbJob job(invocation);
  return CheckJob(job, job.settings);
}

}  // namespace flatgrad::api
