#include "runtime/debug/trace.h"

#include <algorithm>

#include "runtime/debug/thrift.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::debug {
namespace {

// More gradients than this are added in groups, so that a loop's sums share a few plans.
constexpr size_t kMaxTerms = 32;
// Steps are inspected once their results have so many bytes: enough of them to share among threads.
constexpr int64_t kInspectedBytes = int64_t{48} << 20;
constexpr int64_t kLeastSharedBytes = 4096;

class BackwardRecorder {
 public:
  BackwardRecorder(Trace& trace, Inspect inspect)
      : trace_(trace), inspect_(inspect), terms_(trace.values.size()) {}

  void Run() {
    const Problem& problem = *trace_.problem;
    const auto forward_values = static_cast<ValueId>(terms_.size());
    for (size_t index = 0; index < problem.ends.size(); ++index) {
      const ValueId end = trace_.outermost[problem.ends[index]];
      if (!trace_.values[end].varies) continue;
      const TensorType type = trace_.values[end].tensor.type();
      terms_[end].push_back(AddGradient(end, -1,
                                        problem.upstreams.empty()
                                            ? Tensor::FromDoubles(type, Numbers(type.size(), 1))
                                            : problem.upstreams[index]));
    }
    for (int index = trace_.forward_steps; index-- > 0;) {
      Restore(trace_, trace_.steps[index].inputs);
      Restore(trace_, trace_.steps[index].outputs);
      AddPartner(index);
      Await(index);
      if (waiting_bytes_ >= kInspectedBytes) InspectWaiting();
    }
    for (ValueId value = 0; value < forward_values; ++value) {
      trace_.values[value].gradient = Total(value);
    }
    InspectWaiting();
  }

 private:
  void Await(int step) {
    waiting_.push_back(step);
    for (const ValueId output : trace_.steps[step].outputs) {
      if (output != kNoValue) waiting_bytes_ += trace_.values[output].tensor.bytes();
    }
  }

  // No later step reads a forward step's results, or the gradients that a backward one has read.
  void InspectWaiting() {
    inspect_(trace_, waiting_);
    for (const int index : std::exchange(waiting_, {})) {
      const Step& step = trace_.steps[index];
      for (const ValueId id : step.backward() ? step.inputs : step.outputs) {
        if (id == kNoValue || trace_.values[id].is_gradient != step.backward()) continue;
        const Value& value = trace_.values[id];
        const bool is_wanted = step.role != Step::kSum && value.scope == trace_.problem->graph &&
                               (value.is_gradient ? is_wrt_ : is_end_)[value.id];
        if (!is_wanted) Drop(trace_, id);
      }
    }
    waiting_bytes_ = 0;
  }

  ValueId AddGradient(ValueId of, int producer, Tensor tensor) {
    trace_.values.push_back({.producer = producer,
                             .scope = trace_.values[of].scope,
                             .id = trace_.values[of].id,
                             .is_gradient = true});
    const auto value = static_cast<ValueId>(trace_.values.size()) - 1;
    trace_.Store(value, std::move(tensor));
    return value;
  }

  // Runs `step`, whose outputs are gradients of the values `of`, where it has any.
  void Take(Step step, const ValueIds& of) {
    Tensors results = trace_.Run(step, trace_.TensorsOf(step.inputs));
    const auto index = static_cast<int>(trace_.steps.size());
    for (size_t output = 0; output < of.size(); ++output) {
      step.outputs.push_back(
          results[output] ? AddGradient(of[output], index, std::move(results[output])) : kNoValue);
    }
    trace_.steps.push_back(std::move(step));
    Await(index);
  }

  ValueId Total(ValueId value) {
    if (value == kNoValue || terms_[value].empty()) return kNoValue;
    ValueIds& terms = terms_[value];
    const int last = trace_.values[terms.back()].producer;
    if (terms.size() > 1 && last >= 0) {
      const Step& reader = trace_.steps[last];
      Take({{&sum_}, Step::kSum, reader.site, reader.frame, terms}, {value});
      terms = trace_.steps.back().outputs;
    }
    return terms.front();
  }

  void AddPartner(int index) {
    const Step forward = trace_.steps[index];  // A copy, since the list grows.
    const auto reached = [&](ValueId value) { return value != kNoValue && !terms_[value].empty(); };
    if (std::ranges::none_of(forward.outputs, reached)) return;
    Step step{forward.use, forward.role, forward.site, forward.frame, forward.inputs};
    for (size_t input = 0; input < forward.inputs.size(); ++input) {
      step.use.gradients.push_back(Carries(trace_, forward, input) &&
                                   trace_.values[forward.inputs[input]].varies);
    }
    if (std::ranges::count(step.use.gradients, true) == 0) return;
    // Hand-written partners take every upstream, zero or not.
    const bool takes_all = trace_.runner->OwnPartner(*forward.use.node) != nullptr;
    for (const ValueId output : forward.outputs) {
      const bool blank = takes_all && output != kNoValue && !reached(output);
      step.inputs.push_back(
          blank ? AddGradient(output, -1, Tensor::Zeros(trace_.values[output].tensor.type()))
                : Total(output));
    }
    trace_.steps[index].partner = static_cast<int>(trace_.steps.size());
    Take(std::move(step), forward.inputs);
    const ValueIds gradients = trace_.steps.back().outputs;
    for (size_t input = 0; input < gradients.size(); ++input) {
      if (gradients[input] == kNoValue) continue;
      terms_[forward.inputs[input]].push_back(gradients[input]);
      if (terms_[forward.inputs[input]].size() == kMaxTerms) Total(forward.inputs[input]);
    }
  }

  Trace& trace_;
  const Inspect inspect_;
  const std::vector<bool> is_end_ = runtime::Marked(*trace_.problem->graph, trace_.problem->ends);
  const std::vector<bool> is_wrt_ = runtime::Marked(*trace_.problem->graph, trace_.problem->wrt);
  std::vector<int> waiting_;  // The steps that are yet to be inspected.
  int64_t waiting_bytes_ = 0;
  std::vector<ValueIds> terms_;  // For each forward value, the gradients that have reached it.
  const Node& sum_ = trace_.runner->Keep({.name = "sum", .op = "mergeadd", .outputs = {0}});
};

}  // namespace

Tensors Trace::TensorsOf(const ValueIds& ids) const {
  Tensors tensors;
  tensors.reserve(ids.size());
  for (const ValueId id : ids) tensors.push_back(id == kNoValue ? Tensor() : values[id].tensor);
  return tensors;
}

Tensors Trace::Run(const Step& step, absl::Span<const Tensor> operands) const {
  // Glue may have an operand for each iteration, and is not worth a plan.
  if (step.role == Step::kGlue) return runner->RunReference(step.use, operands);
  Tensors results = runner->Run(step.use, operands);
  // A reshape, or a sum's partner, gives what it was given.
  for (Tensor& result : results) {
    if (!result || result.bytes() < kLeastSharedBytes) continue;
    const auto* same = std::ranges::find_if(operands, [&](const Tensor& operand) {
      return operand && operand.stowage() == nullptr && operand.size() == result.size() &&
             operand.Reshaped(result.shape()).Identical(result);
    });
    if (same != operands.end()) result = same->Reshaped(result.shape());
  }
  return results;
}

void Trace::Store(ValueId value, Tensor tensor) {
  if (tensor) values[value].summary = Summarise(tensor);
  if (values[value].producer >= 0) stored_bytes += tensor.bytes();
  values[value].tensor = std::move(tensor);
  values[value].is_dropped = false;
}

std::string Trace::NameOf(ValueId value) const {
  const Value& named = values[value];
  return absl::StrCat(named.id == kNoValue ? "" : named.scope->NameOf(named.id),
                      named.is_gradient ? ".grad" : "");
}

std::string Trace::PathOf(int site) const {
  std::string path = sites[site].node->name;
  for (site = sites[site].caller; site >= 0; site = sites[site].caller) {
    path = absl::StrCat(sites[site].node->name, "/", path);
  }
  return path;
}

std::shared_ptr<const Origin> Trace::OriginOf(int site) const {
  while (!sites[site].node->origin && sites[site].caller >= 0) site = sites[site].caller;
  return sites[site].node->origin;
}

ValueId Trace::GradientOf(ValueId graph_value) const {
  const ValueId value = outermost[graph_value];
  return value == kNoValue ? kNoValue : values[value].gradient;
}

Finding Trace::FindingAt(const Step& step, const char* kind) const {
  Finding finding{.kind = kind,
                  .node = NodeOf(step).name,
                  .op = NodeOf(step).op,
                  .pass = step.backward() ? "backward" : "forward",
                  .picture_node = step.site};
  if (const auto origin = OriginOf(step.site)) finding.origin = *origin;
  for (int frame = step.frame; frame >= 0; frame = frames[frame].parent) {
    const Node& caller = *sites[frames[frame].site].node;
    finding.within.push_back({caller.name, caller.op, frames[frame].function->name,
                              frames[frame].iteration, caller.origin ? *caller.origin : Origin()});
  }
  std::ranges::reverse(finding.within);
  return finding;
}

bool Carries(const Trace& trace, const Step& step, size_t input) {
  return step.inputs[input] != kNoValue && HoldsFloats(trace.values[step.inputs[input]].tensor) &&
         trace.runner->Carries(*step.use.node, input);
}

Trace Record(const Problem& problem, const NodeRunner& runner, Inspect inspect) {
  Trace trace = RecordForward(problem, runner);
  BackwardRecorder(trace, inspect).Run();
  return trace;
}

}  // namespace flatgrad::debug
