#include "runtime/execute/sessions/session.h"

#include <algorithm>

#include "runtime/execute/flow/compiled_flow.h"
#include "runtime/execute/plans/plan_cache.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::runtime {
namespace {

// The results' types for the latest types of inputs whose values had no say in them.
class KnownTypes {
 public:
  using Types = std::vector<TensorType>;

  std::optional<Types> Find(const Types& inputs) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(known_, inputs, &std::pair<Types, Types>::first);
    return found != known_.end() ? std::optional(found->second) : std::nullopt;
  }

  void Add(const Types& inputs, const Types& results) {
    constexpr size_t kMostKnown = 64;
    const std::lock_guard lock(mutex_);
    if (known_.size() == kMostKnown) known_.erase(known_.begin());
    known_.emplace_back(inputs, results);
  }

 private:
  BriefMutex mutex_;
  std::vector<std::pair<Types, Types>> known_;
};

class TensorCaller final : public PlanCache::Caller {
 public:
  TensorCaller(const GraphPart& source, absl::Span<const Tensor> inputs,
               std::vector<Tensor>& outputs, const ops::RunControl& control,
               absl::Span<const Donation> shared = {})
      : source_(source), inputs_(inputs), outputs_(outputs), control_(control), shared_(shared) {}

  bool Fits(const Plan& plan) const override { return AreInputsOf(plan, inputs_); }

  std::vector<Tensor> Inputs() const override {
    Require(inputs_.size() == source_.fed.size(), "the graph needs ", source_.fed.size(),
            " inputs, but got ", inputs_.size());
    for (size_t index = 0; index < inputs_.size(); ++index) {
      if (inputs_[index]) continue;
      Refuse("input ", Quoted(source_.graph->NameOf(source_.fed[index]->value)), " is not fed");
    }
    return {inputs_.begin(), inputs_.end()};
  }

  void Feed(const Backend& backend, RunMemory& memory) const override {
    memory.Feed(backend, inputs_);
  }

  void Run(const PlanCache::Lease& lease) override {
    lease.run->last().Run(inputs_, outputs_, *lease.memory, control_, shared_);
  }

 private:
  const GraphPart& source_;
  absl::Span<const Tensor> inputs_;
  std::vector<Tensor>& outputs_;
  const ops::RunControl& control_;
  absl::Span<const Donation> shared_;
};

}  // namespace

struct Session::State {
  State(GraphPart given, int64_t memory_limit, const Backend& backend, bool spares_memory)
      : source(std::move(given)),
        plans({source.graph, std::bind_front(Expand, std::cref(source)), &backend, memory_limit,
               spares_memory}) {}

  const GraphPart source;
  PlanCache plans;
  KnownTypes types;
};

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::~Session() = default;

absl::StatusOr<std::unique_ptr<Session>> Session::Create(std::shared_ptr<const Graph> graph,
                                                         std::vector<ValueId> outputs,
                                                         absl::Span<const ValueId> variables,
                                                         int64_t memory_limit,
                                                         const Backend& backend,
                                                         bool spares_memory) {
  return Guarded([&] {
    GraphPart source;
    source.vocabulary = std::make_unique<Vocabulary>(*graph, std::make_unique<CompiledFlow>());
    source.needed = graph->Ancestors(outputs);
    source.vocabulary->Check(source.needed);
    const std::vector<bool> variable = Marked(*graph, variables);
    for (const Leaf& leaf : graph->leaves) {
      if (source.needed[leaf.value] && (leaf.kind == LeafKind::kInput || variable[leaf.value])) {
        source.fed.push_back(&leaf);
      }
    }
    source.graph = std::move(graph);
    source.outputs = std::move(outputs);
    return std::unique_ptr<Session>(new Session(
        std::make_unique<State>(std::move(source), memory_limit, backend, spares_memory)));
  });
}

const Graph& Session::graph() const { return *state_->source.graph; }
const Device* Session::device() const { return state_->plans.recipe().backend->device(); }
absl::Span<const Leaf* const> Session::inputs() const { return state_->source.fed; }

absl::Status Session::Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
                          const ops::RunControl& control, absl::Span<const Donation> shared) const {
  return Guarded([&] {
    TensorCaller caller(state_->source, inputs, outputs, control, shared);
    PlanCache::Lease lease;
    state_->plans.Run(caller, lease, control);
    state_->plans.Release(lease);
  });
}

absl::StatusOr<std::shared_ptr<const Plan>> Session::PlanFor(
    absl::Span<const Tensor> inputs) const {
  std::vector<Tensor> outputs;
  return Guarded(
      [&] { return state_->plans.PlanFor(TensorCaller(state_->source, inputs, outputs, {})); });
}

absl::StatusOr<std::vector<TensorType>> Session::TypesFor(absl::Span<const Tensor> inputs,
                                                          const ops::RunControl& control) const {
  return Guarded([&] {
    const KnownTypes::Types given = ops::TypesOf(inputs);
    if (auto known = state_->types.Find(given)) return *std::move(known);
    bool reads_values = false;
    const auto values = [&] {
      reads_values = true;
      return inputs;
    };
    KnownTypes::Types results = InferTypes(state_->plans.recipe(), given, values, control);
    if (!reads_values) state_->types.Add(given, results);
    return results;
  });
}

std::string Session::Listing(absl::Span<const Tensor> inputs) const {
  return ListProgram(state_->plans.recipe(), inputs);
}

Profile Session::Measure(absl::Span<const Tensor> inputs, double seconds) const {
  return runtime::Measure(*OrRefuse(PlanFor(inputs)), inputs, seconds);
}

}  // namespace flatgrad::runtime
