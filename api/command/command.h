// All that the command asks of the library. Internal, and no part of libflatgrad. It takes the
// public Options and gives text or plain data, so no type of the engine reaches cli/.
//
// Messages are in the words of flags. On bad input a function unwinds to the nearest Attempt.
#pragma once

#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "api/options/table.h"
#include "flatgrad/check.h"
#include "flatgrad/generate.h"
#include "flatgrad/training.h"

namespace flatgrad::api {

// Gives the error that ends `work`, or its failure to allocate.
absl::Status Attempt(absl::FunctionRef<void()> work);
[[noreturn]] void Fail(const absl::Status& error);

// As malloc, but it throws if the machine or the container has no room.
void* AllocateOrThrow(size_t bytes);

// One use of a verb.
struct Invocation {
  Takers takers = 0;
  Options options;
  std::function<void(absl::Span<const std::string>)> warn;

  CommandOptions own() const;
  // Does `work` on as many threads as the options say, even on fewer cores.
  void Perform(absl::FunctionRef<void()> work) const;
};

// Each saves what it is asked to, and returns the text to print.
std::string RunModel(const Invocation& invocation);
std::string DifferentiateModel(const Invocation& invocation);
std::string EvaluateModel(const Invocation& invocation);
std::string ExplainModel(const Invocation& invocation);
std::string BenchModel(const Invocation& invocation);
std::string ConvertModel(const Invocation& invocation);
std::string InspectModel(const Invocation& invocation);  // The model's file is mapped, not read.
std::string DescribeOps(const Invocation& invocation);

CheckReport CheckModel(const Invocation& invocation);

// Hands over all that is to be printed, as it comes.
void GenerateText(const Invocation& invocation, const TextCallback& print);

// Hears of a run of training as it goes.
class TrainingWatcher {
 public:
  virtual ~TrainingWatcher() = default;

  virtual void OnOtherRank() = 0;  // First of all, on each rank of mpirun's but the first.
  virtual void OnDataOpen(bool saves_to_stdout) = 0;
  virtual void OnLines(absl::string_view lines) = 0;
  virtual void OnProgress(const Progress& now) = 0;
  // It comes before any other rank can end the job.
  virtual void OnError(const absl::Status& error) = 0;
};

enum class TrainingEnd : uint8_t { kSaved, kStopped, kFailed };

// Trains on all the ranks that mpirun started, and saves the model somewhere whatever happens.
TrainingEnd TrainModel(const Invocation& invocation, TrainingWatcher& watcher);

}  // namespace flatgrad::api
