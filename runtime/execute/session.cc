#include "flatgrad/runtime/execute/session.h"

#include <algorithm>
#include <mutex>

#include "flatgrad/runtime/compile/compile.h"
#include "flatgrad/runtime/execute/execution.h"

namespace flatgrad::runtime {
namespace {

constexpr size_t kMaxPlans = 32;
// Plans are small, but each idle execution holds an arena. Only the latest plans keep theirs.
constexpr size_t kMaxPlansWithArenas = 4;

struct CachedPlan {
  Plan plan;
  std::vector<std::unique_ptr<Execution>> idle;  // Guarded by the session's mutex.
};

bool Fits(const Plan& plan, absl::Span<const Tensor> inputs) {
  return std::ranges::equal(inputs, plan.input_types, {}, &Tensor::type) &&
         std::ranges::all_of(plan.input_guards, [&](const std::pair<int, Tensor>& guard) {
           return inputs[guard.first].Identical(guard.second);
         });
}

}  // namespace

struct Session::State {
  // A plan and, if there was an idle one, an execution of it.
  struct Lease {
    std::shared_ptr<CachedPlan> cached;
    std::unique_ptr<Execution> execution;
  };

  Lease Find(absl::Span<const Tensor> inputs) {
    const std::lock_guard lock(mutex);
    const auto found =
        std::ranges::find_if(plans, [&](const auto& cached) { return Fits(cached->plan, inputs); });
    if (found == plans.end()) return {};
    MoveToFront(found);
    Lease lease{plans.front()};
    if (!lease.cached->idle.empty()) {
      lease.execution = std::move(lease.cached->idle.back());
      lease.cached->idle.pop_back();
    }
    return lease;
  }

  // Compiles without the lock, so that other threads keep running.
  Lease Add(absl::Span<const Tensor> inputs) {
    Require(inputs.size() == source.fed.size(), "the graph needs ", source.fed.size(),
            " inputs, but got ", inputs.size());
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!inputs[index])
        Refuse("input ", Quoted(source.graph->NameOf(source.fed[index]->value)), " is not fed");
    }
    auto cached = std::make_shared<CachedPlan>(CachedPlan{Compile(source, inputs, constants)});
    const std::lock_guard lock(mutex);
    std::erase_if(plans, [&](const auto& other) { return Fits(other->plan, inputs); });
    if (plans.size() == kMaxPlans) plans.pop_back();
    plans.push_back(cached);
    MoveToFront(plans.end() - 1);
    return {std::move(cached)};
  }

  void MoveToFront(std::vector<std::shared_ptr<CachedPlan>>::iterator plan) {
    if (plan == plans.begin()) return;
    std::rotate(plans.begin(), plan, plan + 1);
    if (plans.size() > kMaxPlansWithArenas) plans[kMaxPlansWithArenas]->idle.clear();
  }

  bool Run(Lease lease, absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
           const ops::RunControl& control) {
    if (!lease.execution) lease.execution = std::make_unique<Execution>(lease.cached->plan);
    const bool valid = lease.execution->Run(inputs, outputs, control);
    const std::lock_guard lock(mutex);
    lease.cached->idle.push_back(std::move(lease.execution));
    return valid;
  }

  Source source;
  ConstantCache constants;
  std::mutex mutex;
  std::vector<std::shared_ptr<CachedPlan>> plans;  // The latest first.
};

Session::Session(std::unique_ptr<State> state) : state_(std::move(state)) {}
Session::~Session() = default;

absl::StatusOr<std::unique_ptr<Session>> Session::Create(std::shared_ptr<const Graph> graph,
                                                         std::vector<ValueId> outputs,
                                                         absl::Span<const ValueId> variables,
                                                         int64_t memory_limit) {
  return Guarded([&] {
    auto state = std::make_unique<State>();
    Source& source = state->source;
    source.vocabulary = std::make_unique<Vocabulary>(*graph);
    source.needed = graph->Ancestors(outputs);
    source.vocabulary->Check(source.needed);
    std::vector<bool> variable(graph->value_count());
    for (const ValueId value : variables) variable[value] = true;
    for (const Leaf& leaf : graph->leaves) {
      if (source.needed[leaf.value] && (leaf.kind == LeafKind::kInput || variable[leaf.value])) {
        source.fed.push_back(&leaf);
      }
    }
    source.memory_limit = memory_limit;
    source.graph = std::move(graph);
    source.outputs = std::move(outputs);
    return std::unique_ptr<Session>(new Session(std::move(state)));
  });
}

const Graph& Session::graph() const { return *state_->source.graph; }
absl::Span<const Leaf* const> Session::inputs() const { return state_->source.fed; }
absl::Span<const ValueId> Session::outputs() const { return state_->source.outputs; }

absl::Status Session::Run(absl::Span<const Tensor> inputs, std::vector<Tensor>& outputs,
                          const ops::RunControl& control) const {
  return Guarded([&] {
    if (State::Lease lease = state_->Find(inputs); lease.cached) {
      // A plan whose shapes came from other data may also fail where the right plan would not.
      const bool guarded = !lease.cached->plan.result_guards.empty();
      const absl::StatusOr<bool> valid =
          Guarded([&] { return state_->Run(std::move(lease), inputs, outputs, control); });
      if (!guarded || absl::IsCancelled(valid.status())) OrRefuse(valid.status());
      if (valid.value_or(false)) return;
    }
    if (!state_->Run(state_->Add(inputs), inputs, outputs, control)) {
      RefuseWith(absl::StatusCode::kAborted, "a value that decides a shape changed during the run");
    }
  });
}

absl::StatusOr<std::shared_ptr<const Plan>> Session::PlanFor(
    absl::Span<const Tensor> inputs) const {
  return Guarded([&] {
    State::Lease lease = state_->Find(inputs);
    if (!lease.cached) lease = state_->Add(inputs);
    return std::shared_ptr<const Plan>(lease.cached, &lease.cached->plan);
  });
}

}  // namespace flatgrad::runtime
