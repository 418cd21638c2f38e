// Warnings about gradients that are right, but of little use.
#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "base/wording.h"
#include "runtime/debug/checks.h"

namespace flatgrad::debug {
namespace {

constexpr double kGradientRange = 1e6;  // How far a gradient may shrink or grow from its start.
constexpr double kFloat16Max = 65504;
constexpr int64_t kMinSamples = 16;  // Of one unit, to tell a dead one from an unlucky one.

bool IsLive(const Trace& trace, ValueId value) {
  if (value == kNoValue || trace.values[value].gradient == kNoValue) return false;
  const Value& gradient = trace.values[trace.values[value].gradient];
  return gradient.summary.zeros < gradient.tensor.size();
}

// For each value without a gradient, the last step on its way to an end that lets none through.
// One that gives floats comes before a comparison or an index, of which nobody expects a gradient.
std::vector<int> Cutters(const Trace& trace) {
  std::vector<int> cutters(trace.values.size(), -1);
  std::vector<bool> is_end(trace.values.size());
  for (const ValueId end : trace.problem->ends) is_end[trace.outermost[end]] = true;
  const auto rank = [&](int index) {
    const ValueId output = index < 0 ? kNoValue : trace.steps[index].outputs[0];
    return std::pair(output != kNoValue && HoldsFloats(trace.values[output].tensor), index);
  };
  for (int index = trace.forward_steps; index-- > 0;) {
    const Step& step = trace.steps[index];
    int beyond = -1;
    for (const ValueId output : step.outputs) {
      if (output == kNoValue) continue;
      const int cutter = IsLive(trace, output) || is_end[output] ? index : cutters[output];
      if (cutter < 0 || beyond == index) continue;
      const bool stops_here = cutter == index || !HoldsFloats(trace.values[output].tensor);
      beyond = stops_here ? index : std::max(beyond, cutter);
    }
    for (size_t input = 0; input < step.inputs.size() && beyond >= 0; ++input) {
      if (step.inputs[input] == kNoValue) continue;
      int& cutter = cutters[step.inputs[input]];
      cutter = std::ranges::max(cutter, Carries(trace, step, input) ? beyond : index, {}, rank);
    }
  }
  return cutters;
}

// Whether the step reads a weight of zeros that gets a gradient, as in a fresh low-rank update or
// residual block. One step of training then opens the way.
bool WaitsForWeight(const Trace& trace, const Step& step) {
  const auto is_zero = [&](ValueId value) {
    return IsLive(trace, value) &&
           trace.values[value].summary.zeros == trace.values[value].tensor.size();
  };
  return std::ranges::any_of(step.inputs, [&](ValueId value) {
    while (is_zero(value) && trace.values[value].producer >= 0) {  // Through a transpose or a cast.
      const ValueIds& operands = trace.steps[trace.values[value].producer].inputs;
      value = operands.size() == 1 ? operands[0] : kNoValue;
    }
    return is_zero(value) && std::ranges::any_of(trace.problem->wrt, [&](ValueId id) {
             return trace.outermost[id] == value;
           });
  });
}

void FindUnreached(const Trace& trace, std::vector<Finding>& warnings) {
  const std::vector<int> cutters = Cutters(trace);
  std::map<int, std::vector<std::string>> by_cutter;
  for (const ValueId id : trace.problem->wrt) {
    const ValueId value = trace.outermost[id];
    if (IsLive(trace, value) || (value != kNoValue && trace.values[value].tensor.size() == 0))
      continue;
    by_cutter[value == kNoValue ? -1 : cutters[value]].push_back(trace.problem->graph->NameOf(id));
  }
  for (auto& [cutter, names] : by_cutter) {
    Finding warning{.kind = "no_gradient", .node = names.front()};
    const char* cause = "The loss does not depend on that.";
    if (cutter >= 0) {
      const Step& step = trace.steps[cutter];
      if (WaitsForWeight(trace, step)) continue;
      warning = trace.FindingAt(step, "no_gradient");
      warning.pass = "backward";
      cause = step.partner < 0 || step.use.node->op == "stop_gradient"
                  ? "This node passes none."
                  : "At these inputs, this node passes only zeros.";
    }
    warning.message = absl::StrCat("No gradient reaches ", QuotedList(names, 4), ". ", cause);
    warning.values = std::move(names);
    warnings.push_back(std::move(warning));
  }
}

// The largest gradient at one depth.
struct Level {
  double norm = 0;
  int step = -1;
};

void FindDrift(const Trace& trace, std::vector<Finding>& warnings) {
  double start = 0;
  for (const ValueId end : trace.problem->ends) {
    const ValueId gradient = trace.GradientOf(end);
    if (gradient != kNoValue) start = std::max(start, trace.values[gradient].summary.norm);
  }
  const std::vector<int> depths = Depths(trace);
  std::vector<Level> levels(trace.forward_steps);
  for (int index = 0; index < trace.forward_steps; ++index) {
    const int partner = trace.steps[index].partner;
    if (partner < 0) continue;
    for (const ValueId gradient : trace.steps[partner].outputs) {
      const double norm = gradient == kNoValue ? 0 : trace.values[gradient].summary.norm;
      if (norm > levels[depths[index]].norm) levels[depths[index]] = {norm, partner};
    }
  }
  std::erase_if(levels, [](const Level& level) { return level.step < 0; });
  if (levels.empty() || start == 0) return;
  const auto warn = [&](const char* kind, const char* verb, const Level& crossing, double extreme) {
    warnings.push_back(trace.FindingAt(trace.steps[crossing.step], kind));
    warnings.back().message = absl::StrFormat(
        "The gradient's norm starts at %.3g, and is %.3g after this node.", start, crossing.norm);
    if (extreme == crossing.norm) return;
    absl::StrAppendFormat(&warnings.back().message, " Further back it %s to %.3g.", verb, extreme);
  };
  const auto healthy = std::ranges::find_if(
      levels, [&](const Level& level) { return level.norm * kGradientRange >= start; });
  if (healthy != levels.begin()) {
    warn("vanishing_gradient", "shrinks", *(healthy - 1),
         std::ranges::min_element(levels.begin(), healthy, {}, &Level::norm)->norm);
  }
  const auto huge = std::find_if(levels.rbegin(), levels.rend(), [&](const Level& level) {
    return level.norm > start * kGradientRange;
  });
  if (huge != levels.rend()) {
    warn("exploding_gradient", "grows", *huge, std::ranges::max(levels, {}, &Level::norm).norm);
  }
}

// A unit is a channel of a picture, and otherwise a position on the last axis.
std::string DescribeDead(const Value& output) {
  const Tensor& y = output.tensor;
  if (y.size() < kMinSamples / 2 || 2 * output.summary.zeros < y.size()) return "";
  if (output.summary.zeros == y.size()) return "Every output is 0, so no gradient passes.";
  const int axis = y.rank() >= 4 ? 1 : y.rank() - 1;
  const int64_t units = y.shape()[axis];
  const int64_t stride = DenseStrides(y.shape())[axis];
  // Most channels are silent on any one picture, however large.
  if ((y.rank() >= 4 ? y.shape()[0] : y.size() / units) < kMinSamples) return "";
  std::vector<bool> fires(units);
  const Numbers numbers = y.ToDoubles();
  for (int64_t index = 0; index < y.size(); ++index) {
    if (numbers[index] != 0) fires[index / stride % units] = true;
  }
  const int64_t dead = std::ranges::count(fires, false);
  if (2 * dead < units) return "";
  return absl::StrCat(dead, " of its ", units,
                      " units give 0 for every sample, and pass no gradient.");
}

// Saturated is where the slope is under a hundredth of its largest.
std::string DescribeSaturated(const Value& output, double least) {
  const double margin = 0.0025 * (1 - least);
  const int64_t size = output.tensor.size();
  const int64_t count = std::ranges::count_if(
      output.tensor.ToDoubles(), [&](double y) { return y < least + margin || y > 1 - margin; });
  if (2 * count <= size) return "";
  return absl::StrCat(count, " of its ", size, " outputs are at ", least,
                      " or 1, where almost no gradient passes.");
}

void FindStuckUnits(const Trace& trace, absl::Span<const std::string> stuck,
                    std::vector<Finding>& warnings) {
  std::vector<bool> told(trace.sites.size());
  for (int index = 0; index < trace.forward_steps; ++index) {
    const Step& step = trace.steps[index];
    if (told[step.site] || stuck[index].empty()) continue;
    told[step.site] = true;
    const bool rectifies = trace.runner->FlatOf(*step.use.node) == ops::Flat::kAtZero;
    warnings.push_back(trace.FindingAt(step, rectifies ? "dead_units" : "saturated_units"));
    warnings.back().message = stuck[index];
  }
}

}  // namespace

std::string DescribeStuck(const Trace& trace, int index) {
  const Step& step = trace.steps[index];
  if (step.partner < 0 || step.outputs[0] == kNoValue) return "";
  const ops::Flat flat = trace.runner->FlatOf(*step.use.node);
  if (flat == ops::Flat::kUnstated) return "";
  const Value& output = trace.values[step.outputs[0]];
  if (flat == ops::Flat::kAtZero) return DescribeDead(output);
  return DescribeSaturated(output, flat == ops::Flat::kNearZeroAndOne ? 0 : -1);
}

// Names each place where such values start, and none that they merely flow through.
void FindFloat16Overflow(const Trace& trace, std::vector<Finding>& warnings) {
  const auto overflows = [&](ValueId value) {
    return value != kNoValue && HoldsFloats(trace.values[value].tensor) &&
           trace.values[value].summary.largest() > kFloat16Max;
  };
  absl::flat_hash_set<int> told;
  absl::flat_hash_set<ValueId> seen;
  for (const Step& step : trace.steps) {
    const bool inherits = std::ranges::any_of(step.inputs, overflows);
    for (const ValueId value : inherits ? step.inputs : step.outputs) {
      if (!overflows(value) || (inherits && trace.values[value].producer >= 0)) continue;
      if (!seen.insert(value).second || !told.insert(step.site).second) continue;
      Finding warning = trace.FindingAt(step, "float16_overflow");
      warning.values = {trace.NameOf(value)};
      warning.message = absl::StrCat(Quoted(warning.values[0]), " reaches a size of ",
                                     Shown(trace.values[value].summary.largest()),
                                     ", and float16 ends at ", kFloat16Max, ".");
      warnings.push_back(std::move(warning));
    }
  }
}

std::vector<int> Depths(const Trace& trace) {
  std::vector<int> heights(trace.forward_steps);
  int tallest = 0;
  for (int index = trace.forward_steps; index-- > 0;) {
    tallest = std::max(tallest, heights[index]);
    for (const ValueId input : trace.steps[index].inputs) {
      const int producer = input == kNoValue ? -1 : trace.values[input].producer;
      if (producer >= 0) heights[producer] = std::max(heights[producer], heights[index] + 1);
    }
  }
  for (int& height : heights) height = tallest - height;
  return heights;
}

void CheckHealth(const Trace& trace, absl::Span<const std::string> stuck, CheckResult& result) {
  FindUnreached(trace, result.warnings);
  FindDrift(trace, result.warnings);
  FindStuckUnits(trace, stuck, result.warnings);
  absl::flat_hash_set<int> told;
  for (const int loop : trace.long_loops) {
    if (!told.insert(trace.steps[loop].site).second) continue;
    result.warnings.push_back(trace.FindingAt(trace.steps[loop], "long_loop"));
    result.warnings.back().message =
        absl::StrCat("Unrolling it would pass ", kMaxUnrolledSteps,
                     " steps, so it was checked as a whole. To look inside, run fewer iterations.");
  }
}

}  // namespace flatgrad::debug
