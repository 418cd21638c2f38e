#include "runtime/execute/sessions/two_passes.h"

#include <algorithm>

#include "base/joined.h"
#include "runtime/execute/flow/compiled_flow.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// It stops before a plan's last stage.
class FirstHalf final : public PlanCache::Caller {
 public:
  explicit FirstHalf(absl::Span<const Tensor> inputs) : inputs_(inputs) {}

  bool Fits(const Plan& plan) const override { return AreInputsOf(plan, inputs_); }
  std::vector<Tensor> Inputs() const override { return {inputs_.begin(), inputs_.end()}; }
  void Feed(const Backend& backend, RunMemory& memory) const override {
    memory.Feed(backend, inputs_);
  }
  void Run(const PlanCache::Lease& /*lease*/) override {}

 private:
  absl::Span<const Tensor> inputs_;
};

GraphPart PartOf(const std::shared_ptr<const Graph>& graph, absl::Span<const ValueId> fed,
                 std::vector<ValueId> outputs) {
  GraphPart part{graph, std::make_unique<Vocabulary>(*graph, std::make_unique<CompiledFlow>())};
  part.needed = graph->Ancestors(outputs);
  part.outputs = std::move(outputs);
  part.vocabulary->Check(part.needed);
  const std::vector<const Leaf*> leaves = IndexLeaves(*graph);
  for (const ValueId value : fed) part.fed.push_back(leaves[value]);
  return part;
}

}  // namespace

TwoPasses::TwoPasses(const std::shared_ptr<const Graph>& graph, absl::Span<const ValueId> fed,
                     std::vector<ValueId> results, absl::Span<const Seed> seeds,
                     std::vector<ValueId> gradients)
    : forward_(PartOf(graph, fed, std::move(results))),
      backward_(PartOf(graph, fed, std::move(gradients))),
      plans_({.graph = graph,
              .expand = std::bind_front(&TwoPasses::ExpandBoth, this),
              .backend = &HostBackend(),
              .early_outputs = backward_.outputs.empty() ? 0 : forward_.outputs.size()}) {
  for (const Seed& seed : seeds) {
    seeded_.push_back(std::ranges::find(forward_.outputs, seed.value) - forward_.outputs.begin());
    backward_.fed.push_back(graph->FindLeaf(seed.upstream));
  }
}

// The upstreams' types follow from the first expansion, whose lines the second finds again.
std::vector<Id> TwoPasses::ExpandBoth(ProgramBuilder& builder, ops::Tracer& tracer,
                                      absl::Span<const TensorType> inputs) const {
  std::vector<Id> results = Expand(forward_, builder, tracer, inputs);
  ops::Types types(inputs.begin(), inputs.end());
  for (const size_t index : seeded_) types.push_back(builder.TypeOf(results[index]));
  return Joined(std::move(results), Expand(backward_, builder, tracer, types));
}

std::vector<Tensor> TwoPasses::Forward(absl::Span<const Tensor> inputs, Halfway& halfway) const {
  FirstHalf caller(inputs);
  PlanCache::Lease& lease = halfway.lease_;
  plans_.Run(caller, lease, {});
  std::vector<Tensor> results;
  if (backward_.outputs.empty()) {
    lease.run->last().Run(inputs, results, *lease.memory, {});
    return results;
  }
  const Stage& stage = *lease.entry->plan.stages.back().stage;
  for (size_t index = 0; index < forward_.outputs.size(); ++index) {
    const std::byte* slot = lease.memory->SlotAddress(stage.slots[index]);
    results.push_back(Tensor::Borrow(stage.plan.output_types[index], slot, nullptr).Clone());
  }
  return results;
}

std::vector<Tensor> TwoPasses::Backward(absl::Span<const Tensor> inputs, Halfway& halfway) const {
  const PlanCache::Lease& lease = halfway.lease_;
  const Plan& plan = lease.entry->plan;
  ops::Types types = plan.input_types;
  for (const size_t index : seeded_) {
    types.push_back(plan.stages.back().stage->plan.output_types[index]);
  }
  Require(ops::TypesOf(inputs) == types,
          "an array has changed its dtype or shape between the forward and the backward pass.");
  std::vector<Tensor> gradients;
  lease.run->last().Run(inputs, gradients, *lease.memory, {});
  return gradients;
}

}  // namespace flatgrad::runtime
