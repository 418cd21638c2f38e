// Holds two ways of computing the same values against each other: a node's kernels against the
// reference evaluator, the optimised plans against the trace, and the trace against another engine.
//
// Rounding may be all that is left of a sum that cancels, or may tip a value over a kink. So a gap
// counts only if it is much larger than what jittering the inputs by a few roundings does.
#include <algorithm>
#include <cmath>

#include "flatgrad/graph/random.h"
#include "flatgrad/runtime/debug/checks.h"
#include "flatgrad/runtime/recognise/recognise.h"
#include "flatgrad/runtime/request.h"
#include "flatgrad/runtime/value_names.h"

namespace flatgrad::debug {
namespace {

constexpr int kJitters = 3;
constexpr double kSpreads = 10;  // How many times the effect of jitter a gap must be.
// Plain loops take a few nanoseconds for each. Larger nodes are held against float64 kernels.
constexpr double kMaxReferenceFlops = 2e7;
constexpr char kOurFault[] = " This is a fault in flatgrad, or in a custom op's fast path.";

double ToleranceOf(DType dtype) { return IsHalf(dtype) ? 5e-2 : 1e-3; }

struct Gap {
  double size = 0;
  int64_t element = 0;
  double got = 0;
  double expected = 0;
};

// The widest one, less `relative` times the element. Unless `strict`, an expected value that is not
// finite matches anything.
Gap GapBetween(const Tensor& got, const Tensor& expected, double relative = 0,
               bool strict = false) {
  if (!got || !expected) return {};
  if (got.size() != expected.size()) return {INFINITY};
  const Numbers left = got.ToDoubles();
  const Numbers right = expected.ToDoubles();
  Gap widest;
  for (int64_t i = 0; i < std::ssize(left); ++i) {
    if (left[i] == right[i] || (std::isnan(left[i]) && std::isnan(right[i]))) continue;
    if (!strict && !std::isfinite(right[i])) continue;
    const double size = std::fabs(left[i] - right[i]) - relative * std::fabs(right[i]);
    if (!(size <= widest.size)) widest = {std::isnan(size) ? INFINITY : size, i, left[i], right[i]};
  }
  return widest;
}

Finding& Place(Finding& finding, const Gap& gap, const Tensor& expected) {
  if (expected.size() > 0) finding.element = PositionOf(gap.element, expected.shape());
  finding.got = gap.got;
  finding.expected = gap.expected;
  return finding;
}

std::string At(const Finding& finding) {
  return !finding.element || finding.element->empty() ? "" : " at " + ToString(*finding.element);
}

struct Results {
  Tensors fast;
  Tensors slow;
};
struct Departure {
  size_t index;
  Gap gap;
};

// The first result in which the two sides part, however the inputs are jittered.
std::optional<Departure> FirstDeparture(const Results& plain, double tolerance, double floor,
                                        absl::FunctionRef<Results(uint64_t key)> run_jittered) {
  std::vector<Results> trials;
  for (size_t index = 0; index < plain.slow.size(); ++index) {
    const Gap gap = GapBetween(plain.fast[index], plain.slow[index]);
    if (gap.size == 0) continue;
    const double allowed = tolerance * Summarise(plain.slow[index].ToDoubles()).largest() + floor;
    if (gap.size <= allowed) continue;
    while (trials.size() < kJitters) {
      trials.push_back(Guarded([&] { return run_jittered(trials.size()); }).value_or(plain));
    }
    double least = gap.size;
    double spread = 0;
    for (const Results& trial : trials) {
      least = std::min(least, GapBetween(trial.fast[index], trial.slow[index]).size);
      spread = std::max({spread, GapBetween(trial.slow[index], plain.slow[index]).size,
                         GapBetween(trial.fast[index], plain.fast[index]).size});
    }
    if (least > allowed + kSpreads * spread) return Departure{index, gap};
  }
  return std::nullopt;
}

std::optional<Finding> CheckKernel(const Trace& trace, const Step& step) {
  if (step.role != Step::kNode) return std::nullopt;
  const NodeRunner& runner = *trace.runner;
  double epsilon = EpsilonOf(kFloat32);
  double tolerance = ToleranceOf(kFloat32);
  double scale = 0;  // What a saturated op's rounding is relative to, however small its results.
  for (size_t input = 0; input < step.inputs.size(); ++input) {
    if (step.inputs[input] == kNoValue) continue;
    const Value& value = trace.values[step.inputs[input]];
    if (!HoldsFloats(value.tensor)) continue;
    if (value.summary.non_finite > 0) return std::nullopt;  // Kernels spread those differently.
    epsilon = std::max(epsilon, EpsilonOf(value.tensor.dtype()));
    tolerance = std::max(tolerance, ToleranceOf(value.tensor.dtype()));
    if (input < step.use.gradients.size()) continue;
    scale = std::max(scale, std::min(value.summary.largest(), step.backward() ? INFINITY : 1.0));
  }
  const Tensors operands = trace.TensorsOf(step.inputs);
  // A partner that gives a wrong shape has no plan, and has been reported.
  const absl::StatusOr<NodeRunner::Facts> facts =
      Guarded([&] { return runner.FactsOf(step.use, operands); });
  if (!facts.ok()) return std::nullopt;
  const bool plain_loops =
      facts->flops <= kMaxReferenceFlops || runner.IsUserWritten(*step.use.node);
  const auto slow = [&](const Tensors& given) {
    return plain_loops ? runner.RunReference(step.use, given)
                       : runner.Run({step.use.node, step.use.gradients, true}, Widened(given));
  };
  const Results plain{trace.TensorsOf(step.outputs), slow(operands)};
  const std::optional<Departure> departure =
      FirstDeparture(plain, tolerance, 16 * epsilon * scale, [&](uint64_t key) {
        Tensors moved = operands;
        for (size_t input = 0; input < moved.size(); ++input) {
          if (!facts->settings[input])
            moved[input] = Jittered(moved[input], RandomBits(key, input));
        }
        return Results{runner.Run(step.use, moved), slow(moved)};
      });
  if (!departure) return std::nullopt;
  Finding fault = trace.FindingAt(step, "engine_mismatch");
  Place(fault, departure->gap, plain.slow[departure->index]);
  fault.values = {trace.NameOf(step.outputs[departure->index])};
  fault.message = absl::StrCat("Its compiled kernels give ", Shown(*fault.got), " for ",
                               Quoted(fault.values[0]), At(fault), ", but the reference gives ",
                               Shown(*fault.expected), ".", kOurFault);
  fault.reproduction = Reproduce(trace, step);
  return fault;
}

// The problem with its inputs and parameters jittered. Constants may decide shapes.
Problem Jittered(Problem problem, uint64_t key) {
  for (const Leaf& leaf : problem.graph->leaves) {
    if (leaf.kind == LeafKind::kConstant) continue;
    Tensor& tensor = problem.leaves[leaf.value];
    tensor = debug::Jittered(tensor, RandomBits(key, leaf.value));
  }
  return problem;
}

// A value of the graph, or its gradient.
struct Quantity {
  ValueId id;
  bool gradient;

  ValueId In(const Trace& trace) const {
    return gradient ? trace.GradientOf(id) : trace.outermost[id];
  }
};

// Those that the trace holds, in the order in which they are computed.
std::vector<Quantity> Computed(const Trace& trace, absl::Span<const ValueId> ids, bool gradient) {
  std::vector<Quantity> quantities;
  for (const ValueId id : ids) {
    if (Quantity{id, gradient}.In(trace) != kNoValue) quantities.push_back({id, gradient});
  }
  std::ranges::stable_sort(quantities, {}, [&](Quantity quantity) {
    const ValueId value = trace.outermost[quantity.id];
    return gradient ? -value : value;
  });
  return quantities;
}

std::vector<ValueId> AllValues(const Graph& graph) {
  const Ints all = Iota(graph.value_count());
  return {all.begin(), all.end()};
}

Tensors FromTrace(const Trace& trace, absl::Span<const Quantity> quantities) {
  ValueIds values;
  for (const Quantity quantity : quantities) values.push_back(quantity.In(trace));
  return trace.TensorsOf(values);
}

// As `run` or `grad` computes them. The quantities are all gradients, or none is.
Tensors FromPlan(const Problem& problem, absl::Span<const Quantity> quantities) {
  Graph graph = *problem.graph;
  for (Leaf& leaf : graph.leaves) leaf.data = problem.leaves[leaf.value];
  std::vector<ValueId> ids;
  for (const Quantity quantity : quantities) ids.push_back(quantity.id);
  std::vector<runtime::Seed> seeds = runtime::SeedsFor(problem.ends);
  for (size_t index = 0; index < problem.upstreams.size(); ++index) {
    seeds[index].upstream =
        graph.AppendLeaf(LeafKind::kInput, "upstream", problem.upstreams[index]);
  }
  if (quantities.front().gradient) runtime::Recognise(graph, problem.ends, ids);
  runtime::BoundRequest bound(
      quantities.front().gradient
          ? runtime::RequestGradients(std::move(graph), seeds, ids, {}, nullptr)
          : runtime::RequestValues(std::move(graph), ids),
      {});
  bound.Run();
  NamedTensors named = bound.Results();
  Tensors results;
  for (const ValueId id : ids) results.push_back(named[problem.graph->NameOf(id)]);
  return results;
}

// At the step that made the value, or else under the value's own name.
Finding FindingFor(const Trace& trace, ValueId value, const char* kind) {
  const int producer = trace.values[value].producer;
  Finding finding = producer >= 0 ? trace.FindingAt(trace.steps[producer], kind)
                                  : Finding{.kind = kind, .node = trace.NameOf(value)};
  if (producer >= 0) finding.reproduction = Reproduce(trace, trace.steps[producer]);
  finding.values = {trace.NameOf(value)};
  return finding;
}

double CoarsestTolerance(const Trace& trace) {
  const bool any_half = std::ranges::any_of(
      trace.values, [](const Value& value) { return IsHalf(value.tensor.dtype()); });
  return ToleranceOf(any_half ? kFloat16 : kFloat32);
}

std::optional<Finding> CheckPlan(const Trace& trace, absl::Span<const Quantity> quantities) {
  if (quantities.empty()) return std::nullopt;
  const Results plain{FromPlan(*trace.problem, quantities), FromTrace(trace, quantities)};
  // A gradient that is zero in theory is rounding noise of the size of the others.
  double floor = 0;
  for (const Quantity quantity : quantities) {
    if (quantity.gradient)
      floor = std::max(floor, trace.values[quantity.In(trace)].summary.largest());
  }
  const double tolerance = CoarsestTolerance(trace);
  const std::optional<Departure> departure =
      FirstDeparture(plain, tolerance, 1e-3 * tolerance * floor, [&](uint64_t key) {
        const Problem moved = Jittered(*trace.problem, key);
        return Results{FromPlan(moved, quantities),
                       FromTrace(Record(moved, *trace.runner), quantities)};
      });
  if (!departure) return std::nullopt;
  Finding fault = FindingFor(trace, quantities[departure->index].In(trace), "engine_mismatch");
  Place(fault, departure->gap, plain.slow[departure->index]);
  fault.message =
      absl::StrCat("The optimised plan gives ", Shown(*fault.got), " for ", Quoted(fault.values[0]),
                   At(fault), ", but node by node it is ", Shown(*fault.expected), ".", kOurFault);
  return fault;
}

bool SameButForOnes(Shape a, Shape b) {
  for (Shape* shape : {&a, &b})
    shape->erase(std::remove(shape->begin(), shape->end(), 1), shape->end());
  return a == b;
}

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
    for (const Quantity quantity : Computed(trace, AllValues(graph), gradient)) {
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

void CheckKernels(const Trace& trace, CheckResult& result) {
  std::vector<std::unique_ptr<Finding>> faults(trace.steps.size());
  ForEachInParallel(static_cast<int>(faults.size()), [&](int index) {
    std::optional<Finding> fault = CheckKernel(trace, trace.steps[index]);
    if (fault) faults[index] = std::make_unique<Finding>(*std::move(fault));
  });
  std::vector<bool> told(trace.sites.size());
  for (const std::unique_ptr<Finding>& fault : faults) {
    if (!fault || told[fault->picture_node]) continue;
    told[fault->picture_node] = true;
    result.faults.push_back(std::move(*fault));
  }
}

void CheckPlans(const Trace& trace, CheckResult& result) {
  const Problem& problem = *trace.problem;
  for (const bool gradient : {false, true}) {
    const std::optional<Finding> fault =
        CheckPlan(trace, Computed(trace, gradient ? problem.wrt : problem.ends, gradient));
    if (!fault) continue;
    // Asking for every value shows where it starts, unless that undoes the optimisation at fault.
    result.faults.push_back(
        CheckPlan(trace, Computed(trace, AllValues(*problem.graph), gradient)).value_or(*fault));
    return;
  }
}

void CheckAgainst(const Trace& trace, const NamedTensors& theirs, std::optional<double> tolerance,
                  CheckResult& result) {
  const std::vector<Dumped> matched = Match(trace, theirs);
  NamedTensors unmatched = theirs;
  for (const Dumped& dumped : matched) unmatched.erase(dumped.name);
  for (const ValueId id : trace.problem->wrt) {  // Where we have no gradient, zeros agree.
    for (const char* suffix : {"", ".grad"}) {
      const auto found = unmatched.find(trace.problem->graph->NameOf(id) + suffix);
      if (found == unmatched.end()) continue;
      if (Summarise(found->second.ToDoubles()).zeros == found->second.size())
        unmatched.erase(found);
    }
  }
  std::vector<std::string> names;
  for (const auto& [name, tensor] : unmatched) names.push_back(name);
  Require(names.size() < theirs.size(),
          "no array to compare against is named like a value that the loss needs, "
          "or like its gradient, NAME.grad. The arrays are ",
          runtime::QuotedList(names), ".");
  if (!names.empty()) {
    result.warnings.push_back(
        {.kind = "unmatched_arrays",
         .message = absl::StrCat("Nothing that was computed is named ",
                                 runtime::QuotedList(names, 4), ", so that was not compared."),
         .values = names});
  }
  std::deque<Problem> moved;
  std::vector<Trace> trials;
  const double usual = CoarsestTolerance(trace);
  for (size_t index = 0; index < matched.size(); ++index) {
    const auto& [name, tensor, quantity] = matched[index];
    const Value& ours = trace.values[quantity.In(trace)];
    const bool fits = SameButForOnes(tensor.shape(), ours.tensor.shape());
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
