// The plans of one computation: one for each set of input types, and of values that decide a shape.
// It keeps the most recent ones, within a bound on their bytes, and the memory in which they run:
// one piece for each thread that has run at once, whatever its plan. Any number of threads may use
// it at once. Internal.
#pragma once

#include <memory>
#include <vector>

#include "base/brief_mutex.h"
#include "runtime/compile/compile.h"
#include "runtime/compile/stage.h"

namespace flatgrad::runtime {

// Whether the inputs have a plan's types, and meet its input guards.
bool AreInputsOf(const Plan& plan, absl::Span<const Tensor> inputs);

class PlanCache {
 public:
  struct Entry {
    Plan plan;
    std::vector<std::unique_ptr<StagedRun>> idle;  // Guarded by the cache's mutex.
  };

  // A plan, with a run of it and memory that its holder has alone. Any may be missing.
  struct Lease {
    std::shared_ptr<Entry> entry;
    std::unique_ptr<StagedRun> run;
    std::unique_ptr<RunMemory> memory;
  };

  // The inputs and outputs of one run, however their owner keeps them.
  class Caller {
   public:
    virtual bool Fits(const Plan& plan) const = 0;  // Its input types and input guards.
    virtual std::vector<Tensor> Inputs() const = 0;
    virtual void Feed(const Backend& backend, RunMemory& memory) const = 0;  // As RunMemory::Feed.
    virtual void Run(const Lease& lease) = 0;                                // The last stage.

   protected:
    ~Caller() = default;
  };

  explicit PlanCache(Recipe recipe) : recipe_(std::move(recipe)) {}

  const Recipe& recipe() const { return recipe_; }

  // Runs the plan that is right for the caller, and leaves it in `lease`. One that is there already
  // is tried first, without the lock. It may refuse.
  void Run(Caller& caller, Lease& lease, const ops::RunControl& control);
  void Release(Lease& lease);

  // The plan that Run would try first.
  std::shared_ptr<const Plan> PlanFor(const Caller& caller);

 private:
  using Accept = absl::FunctionRef<bool(const Plan&)>;

  // Puts the latest plan that is accepted in the place of the lease's, or else leaves none there.
  bool Switch(Lease& lease, Accept accept);
  void Add(const Caller& caller, Lease& lease, absl::Span<const Plan::EarlyStage> done,
           const ops::RunControl& control);
  void RunStages(const Caller& caller, Lease& lease, const ops::RunControl& control);
  // These three need the lock.
  std::unique_ptr<RunMemory> TakeMemory(int64_t bytes);
  size_t PlansWithinBound() const;
  void DropOversizedMemory();

  const Recipe recipe_;
  BriefMutex mutex_;
  std::vector<std::shared_ptr<Entry>> entries_;  // The latest first.
  std::vector<std::unique_ptr<RunMemory>> idle_memory_;
};

}  // namespace flatgrad::runtime
