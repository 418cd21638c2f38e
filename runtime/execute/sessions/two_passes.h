// Runs a graph's forward pass now, and its backward pass once the upstream gradients are known, as
// another engine's autograd needs. The two are halves of one plan, so the second reads what the
// first has left, in the back end's own layouts, and computes nothing again. Internal; any number
// of threads may share one, and it may refuse (refusal.h). It works on the host.
#pragma once

#include <memory>
#include <vector>

#include "runtime/execute/plans/plan_cache.h"
#include "runtime/transform/autodiff/differentiate.h"

namespace flatgrad::runtime {

class TwoPasses {
 public:
  // What a forward pass has left. It must end before the TwoPasses does.
  class Halfway {
   public:
    explicit Halfway(const TwoPasses& passes) : plans_(passes.plans_) {}
    Halfway(const Halfway&) = delete;
    Halfway& operator=(const Halfway&) = delete;
    ~Halfway() { plans_.Release(lease_); }

   private:
    friend class TwoPasses;
    PlanCache& plans_;
    PlanCache::Lease lease_;
  };

  // `fed` are the leaves that a forward pass is given. Each seed is one of the `results`, and has
  // an input of its own as its upstream.
  TwoPasses(const std::shared_ptr<const Graph>& graph, absl::Span<const ValueId> fed,
            std::vector<ValueId> results, absl::Span<const Seed> seeds,
            std::vector<ValueId> gradients);

  // Gives the results, which are the caller's to change.
  std::vector<Tensor> Forward(absl::Span<const Tensor> inputs, Halfway& halfway) const;
  // Takes the same inputs again, and then the upstreams, in the types of their results.
  std::vector<Tensor> Backward(absl::Span<const Tensor> inputs, Halfway& halfway) const;

 private:
  std::vector<Id> ExpandBoth(ProgramBuilder& builder, ops::Tracer& tracer,
                             absl::Span<const TensorType> inputs) const;

  GraphPart forward_;
  GraphPart backward_;
  std::vector<size_t> seeded_;  // Places among the results.
  mutable PlanCache plans_;
};

}  // namespace flatgrad::runtime
