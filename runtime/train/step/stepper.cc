#include "runtime/train/step/stepper.h"

#include "base/about.h"
#include "base/refusal.h"
#include "graph/signature.h"
#include "runtime/compile/plan.h"

namespace flatgrad::runtime {

Stepper::Stepper(std::shared_ptr<const Graph> graph, std::vector<ValueId> results,
                 std::vector<Update> updates, absl::Span<const ValueId> variables,
                 LeafTensors& leaves, const TrainOptions& options)
    : leaves_(leaves),
      control_{.max_iterations = options.max_iterations},
      updates_(std::move(updates)) {
  for (const Update& update : updates_) results.push_back(update.next);
  outputs_.resize(results.size());
  // An adapter has few weights and little state, so activations are nearly all of a step's memory.
  const bool spares_memory = graph->signature().tensors.adapter != nullptr;
  session_ = OrRefuse(Session::Create(std::move(graph), std::move(results), variables,
                                      options.memory_limit, *options.backend, spares_memory));
  inputs_.resize(session_->inputs().size());
  if (session_->device() == nullptr) return;
  placed_.assign(variables.begin(), variables.end());
  for (size_t index = 0; index < updates_.size(); ++index) {
    outputs_[outputs_.size() - 1 - index] = StandInOn(session_->device());
  }
}

void Stepper::Bind() {
  for (const ValueId variable : placed_) {
    Tensor& present = leaves_[variable];
    if (present.device() == session_->device()) continue;
    present = About(Quoted(session_->graph().NameOf(variable)),
                    [&] { return present.On(*session_->device()); });
  }
  for (size_t index = 0; index < inputs_.size(); ++index) {
    inputs_[index] = leaves_[session_->inputs()[index]->value];
  }
}

bool Stepper::MayRepeat() {
  Bind();
  return !OrRefuse(session_->PlanFor(inputs_))->stages.empty();
}

absl::Span<const Tensor> Stepper::Run() {
  Bind();
  OrRefuse(session_->Run(inputs_, outputs_, control_));
  return absl::MakeConstSpan(outputs_).first(outputs_.size() - updates_.size());
}

void Stepper::Commit() {
  size_t output = outputs_.size() - updates_.size();
  for (const Update& update : updates_) std::swap(leaves_[update.variable], outputs_[output++]);
}

BatchFeeder::BatchFeeder(const Graph& graph, Dataset data, LeafTensors& leaves,
                         const Device* device)
    : data_(std::move(data)), leaves_(leaves), reader_(data_, device) {
  const NamedTensors& batch = reader_.Read({});
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput) continue;
    const auto found = batch.find(graph.NameOf(leaf.value));
    if (found != batch.end()) {
      fed_.emplace_back(leaf.value, &found->second);
    } else if (const auto whole = data_.whole().find(graph.NameOf(leaf.value));
               whole != data_.whole().end()) {
      defaults_.emplace_back(leaf.value, whole->second);
    } else if (leaf.data) {
      defaults_.emplace_back(leaf.value, leaf.data);
    }
  }
}

void BatchFeeder::Feed(IntSpan samples, IntSpan next) {
  reader_.Read(samples, next);
  for (const auto& [input, batch] : fed_) leaves_[input] = *batch;
  for (const auto& [input, value] : defaults_) leaves_[input] = value;
}

}  // namespace flatgrad::runtime
