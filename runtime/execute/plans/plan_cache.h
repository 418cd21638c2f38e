// The plans of one computation: one for each set of input types, and of values that decide a shape.
// It keeps the most recent ones. Any number of threads may use it at once. Internal.
#pragma once

#include <memory>
#include <vector>

#include "base/brief_mutex.h"
#include "runtime/compile/compile.h"

namespace flatgrad::runtime {

class PlanCache {
 public:
  struct Entry {
    Plan plan;
    std::vector<std::unique_ptr<PlanRun>> idle;  // Guarded by the cache's mutex.
  };

  // A plan, and a run of it that its holder has alone. Either may be missing.
  struct Lease {
    std::shared_ptr<Entry> entry;
    std::unique_ptr<PlanRun> run;
  };

  // The inputs and outputs of one run, however their owner keeps them.
  class Caller {
   public:
    virtual bool Fits(const Plan& plan) const = 0;  // Its input types and input guards.
    virtual std::vector<Tensor> Inputs() const = 0;
    virtual bool Run(const Lease& lease) = 0;  // As PlanRun::Run.

   protected:
    ~Caller() = default;
  };

  // `constants` must outlive this.
  PlanCache(Recipe recipe, ConstantCache& constants)
      : recipe_(std::move(recipe)), constants_(constants) {}

  const Recipe& recipe() const { return recipe_; }

  // Runs the plan that is right for the caller, and leaves it in `lease`. One that is there already
  // is tried first, without the lock. It may refuse.
  void Run(Caller& caller, Lease& lease, const ops::RunControl& control);
  void Release(Lease& lease);

  // The plan that Run would try first.
  std::shared_ptr<const Plan> PlanFor(const Caller& caller);

 private:
  Lease Find(absl::FunctionRef<bool(const Plan&)> accept);
  Lease Add(const Caller& caller, const ops::RunControl& control);
  bool RunGuarded(Caller& caller, Lease& lease);
  void MoveToFront(std::vector<std::shared_ptr<Entry>>::iterator entry);

  const Recipe recipe_;
  ConstantCache& constants_;
  BriefMutex mutex_;
  std::vector<std::shared_ptr<Entry>> entries_;  // The latest first.
};

}  // namespace flatgrad::runtime
