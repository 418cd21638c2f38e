// Holds the trace against another engine's values and gradients.
#include <algorithm>
#include <cmath>
#include <deque>

#include "base/wording.h"
#include "graph/elements.h"
#include "runtime/debug/checks.h"
#include "runtime/debug/comparison.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::debug {
namespace {

// Another engine's array, and what it stands for.
struct Dumped {
  std::string name;
  Tensor tensor;
  Quantity quantity;
};

// In the order in which we compute them. `flatgrad grad` saves a gradient under its value's name,
// so a bare name of a `wrt` stands for whichever of the two its array is nearer to.
std::vector<Dumped> Match(const Trace& trace, const NamedTensors& theirs) {
  const Graph& graph = *trace.problem->graph;
  std::vector<bool> bare_gradient(graph.value_count());
  for (const ValueId id : trace.problem->wrt) {
    const auto found = theirs.find(graph.NameOf(id));
    if (found == theirs.end() || theirs.contains(found->first + ".grad")) continue;
    const Tensors ours = trace.TensorsOf({trace.outermost[id], trace.GradientOf(id)});
    if (!ours[0]) continue;
    const Tensor gradient = ours[1] ? ours[1] : Tensor::Zeros(ours[0].type());
    const double from_value = GapBetween(found->second, ours[0], 0, true).size;
    bare_gradient[id] =
        std::isinf(from_value) || GapBetween(found->second, gradient).size < from_value;
  }
  std::vector<Dumped> matched;
  for (const bool gradient : {false, true}) {
    for (const Quantity quantity : Computed(trace, runtime::AllValues(graph), gradient)) {
      if (!gradient && bare_gradient[quantity.id]) continue;
      const bool suffixed = gradient && !bare_gradient[quantity.id];
      const std::string name = graph.NameOf(quantity.id) + (suffixed ? ".grad" : "");
      if (suffixed && graph.Find(name) != kNoValue) continue;  // The graph's own value has it.
      const auto found = theirs.find(name);
      if (found != theirs.end()) matched.push_back({name, found->second, quantity});
    }
  }
  return matched;
}

}  // namespace

void CheckAgainst(const Trace& trace, const NamedTensors& theirs, std::optional<double> tolerance,
                  CheckResult& result) {
  const std::vector<Dumped> matched = Match(trace, theirs);
  NamedTensors unmatched = theirs;
  for (const Dumped& dumped : matched) unmatched.erase(dumped.name);
  for (const ValueId id : trace.problem->wrt) {  // Where we have no gradient, zeros agree.
    for (const char* suffix : {"", ".grad"}) {
      const auto found = unmatched.find(trace.problem->graph->NameOf(id) + suffix);
      if (found == unmatched.end()) continue;
      if (Summarise(found->second).zeros == found->second.size()) unmatched.erase(found);
    }
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : unmatched) names.push_back(name);
  Require(names.size() < theirs.size(),
          "no array to compare against is named like a value that the loss needs, "
          "or like its gradient, NAME.grad. The arrays are ",
          QuotedList(names), ".");
  if (!names.empty()) {
    result.warnings.push_back(
        {.kind = "unmatched_arrays",
         .message = absl::StrCat("Nothing that was computed is named ", QuotedList(names, 4),
                                 ", so that was not compared."),
         .values = names});
  }
  std::deque<Problem> moved;
  std::vector<Trace> trials;
  const double usual = CoarsestTolerance(trace);
  for (size_t index = 0; index < matched.size(); ++index) {
    const auto& [name, tensor, quantity] = matched[index];
    const Value& ours = trace.values[quantity.In(trace)];
    const bool fits = WithoutOnes(tensor.shape()) == WithoutOnes(ours.tensor.shape());
    const double relative = !HoldsFloats(ours.tensor)
                                ? 0
                                : tolerance.value_or(std::max(usual, ToleranceOf(tensor.dtype())));
    const Gap gap = GapBetween(tensor, ours.tensor, relative, true);
    const double allowed = relative * TypicalSize(ours.tensor.ToDoubles());
    if (fits && gap.size <= allowed) continue;
    double spread = 0;
    for (size_t trial = 0; trial < kJitters && fits && !tolerance; ++trial) {
      if (trial == trials.size()) {
        trials.push_back(
            Record(moved.emplace_back(Jittered(*trace.problem, trial)), *trace.runner));
      }
      spread =
          std::max(spread, GapBetween(FromTrace(trials[trial], {quantity})[0], ours.tensor).size);
    }
    if (fits && std::isfinite(gap.size) && gap.size <= allowed + kSpreads * spread) continue;
    Finding fault = FindingFor(trace, quantity.In(trace), "mismatch");
    fault.values = {name};
    if (fits) Place(fault, gap, ours.tensor);
    fault.message = absl::StrCat(
        "The other engine's ", quantity.gradient ? "gradient " : "value ", Quoted(name), " is ",
        fits ? Shown(gap.got) + At(fault) : ToString(tensor.type()), ", but ours is ",
        fits ? Shown(gap.expected) : ToString(ours.tensor.type()),
        ". It is the first to depart, after ", Counted(static_cast<int64_t>(index), "array"),
        " that agreed.");
    result.faults.push_back(std::move(fault));
    return;
  }
}

}  // namespace flatgrad::debug
