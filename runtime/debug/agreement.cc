// Holds the engine against itself: a node's kernels against the reference evaluator, and the
// optimised plans against the trace.
#include <algorithm>
#include <cmath>

#include "base/random.h"
#include "runtime/debug/checks.h"
#include "runtime/debug/comparison.h"
#include "runtime/debug/corner.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/transform/recognise/stabilise.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::debug {
namespace {

// Plain loops take a few nanoseconds for each. Larger nodes are held against float64 kernels.
constexpr double kMaxReferenceFlops = 2e7;
constexpr double kFlopsPerResult = 20;  // What an element costs a definition of several ops.
// Of operands and results together, which take twice their room again in float64. A larger node is
// compared on a corner, and whole only as part of the plans.
constexpr int64_t kMostComparedElements = int64_t{6} << 20;
constexpr char kOurFault[] = " This is a fault in flatgrad, or in a custom op's fast path.";

struct Results {
  Tensors fast;
  Tensors slow;
};
struct Departure {
  size_t index;
  Gap gap;
  Tensor fast;
  Tensor slow;
  double allowed;
  double least = gap.size;  // Of the gaps, however the inputs are jittered.
  double spread = 0;        // What that jitter does to either side.
};

// The first result in which the two sides part, however the inputs are jittered.
std::optional<Departure> FirstDeparture(Results plain, double tolerance, double floor,
                                        absl::FunctionRef<Results(uint64_t key)> run_jittered) {
  std::vector<Departure> suspects;
  for (size_t index = 0; index < plain.slow.size(); ++index) {
    const Gap gap = GapBetween(plain.fast[index], plain.slow[index]);
    if (gap.size == 0) continue;
    const double allowed = tolerance * Summarise(plain.slow[index]).largest() + floor;
    if (gap.size > allowed)
      suspects.push_back({index, gap, plain.fast[index], plain.slow[index], allowed});
  }
  plain = {};
  for (int key = 0; key < kJitters && !suspects.empty(); ++key) {
    const absl::StatusOr<Results> trial = Guarded([&] { return run_jittered(key); });
    if (!trial.ok()) continue;
    for (Departure& each : suspects) {
      const auto& [fast, slow] = std::tie(trial->fast[each.index], trial->slow[each.index]);
      each.least = std::min(each.least, GapBetween(fast, slow).size);
      each.spread = std::max(
          {each.spread, GapBetween(slow, each.slow).size, GapBetween(fast, each.fast).size});
    }
    std::erase_if(suspects, [](const Departure& each) {
      return each.least <= each.allowed + kSpreads * each.spread;
    });
  }
  return suspects.empty() ? std::nullopt : std::optional(suspects.front());
}

// As `run` or `grad` computes them. The quantities are all gradients, or none is.
Tensors FromPlan(const Problem& problem, absl::Span<const Quantity> quantities,
                 const runtime::Backend& backend) {
  Graph graph = *problem.graph;
  for (Leaf& leaf : graph.leaves) leaf.data = problem.leaves[leaf.value];
  std::vector<ValueId> ids;
  for (const Quantity quantity : quantities) ids.push_back(quantity.id);
  std::vector<runtime::Seed> seeds = runtime::SeedsFor(problem.ends);
  for (size_t index = 0; index < problem.upstreams.size(); ++index) {
    seeds[index].upstream =
        graph.AppendLeaf(LeafKind::kInput, "upstream", problem.upstreams[index]);
  }
  runtime::Request request =
      quantities.front().gradient
          ? runtime::RequestGradients(std::move(graph), seeds, ids, {}, nullptr)
          : runtime::RequestValues(std::move(graph), ids);
  request.backend = &backend;
  runtime::BoundRequest bound(std::move(request), {});
  bound.Run();
  NamedTensors named = bound.Results();
  Tensors results;
  for (const ValueId id : ids) results.push_back(named[problem.graph->NameOf(id)]);
  return results;
}

std::optional<Finding> CheckPlan(const Trace& trace, absl::Span<const Quantity> quantities) {
  if (quantities.empty()) return std::nullopt;
  Results plain{FromPlan(*trace.problem, quantities, trace.runner->backend()),
                FromTrace(trace, quantities)};
  // A gradient that is zero in theory is rounding noise of the size of the others.
  double floor = 0;
  for (const Quantity quantity : quantities) {
    if (quantity.gradient)
      floor = std::max(floor, trace.values[quantity.In(trace)].summary.largest());
  }
  const double tolerance = CoarsestTolerance(trace);
  const std::optional<Departure> departure =
      FirstDeparture(std::move(plain), tolerance, 1e-3 * tolerance * floor, [&](uint64_t key) {
        const Problem moved = Jittered(*trace.problem, key);
        return Results{FromPlan(moved, quantities, trace.runner->backend()),
                       FromTrace(Record(moved, *trace.runner), quantities)};
      });
  if (!departure) return std::nullopt;
  Finding fault = FindingFor(trace, quantities[departure->index].In(trace), "engine_mismatch");
  Place(fault, departure->gap, departure->slow);
  fault.message =
      absl::StrCat("The optimised plan gives ", Shown(*fault.got), " for ", Quoted(fault.values[0]),
                   At(fault), ", but node by node it is ", Shown(*fault.expected), ".", kOurFault);
  return fault;
}

// A plan hands 16-bit values on unrounded, so it keeps what underflows node by node.
bool UnderflowsFloat16(const Value& value) {
  constexpr double kSmallestNormal = 0x1p-14;
  return value.producer >= 0 && value.tensor && value.tensor.dtype() == kFloat16 &&
         value.tensor.size() > 0 && value.summary.largest() < kSmallestNormal;
}

void CheckPlansAgainst(const Trace& trace, CheckResult& result) {
  if (std::ranges::any_of(trace.values, UnderflowsFloat16)) return;
  const Problem& problem = *trace.problem;
  for (const bool gradient : {false, true}) {
    const std::optional<Finding> fault =
        CheckPlan(trace, Computed(trace, gradient ? problem.wrt : problem.ends, gradient));
    if (!fault) continue;
    // Asking for every value shows where it starts, unless that undoes the optimisation at fault.
    result.faults.push_back(
        CheckPlan(trace, Computed(trace, runtime::AllValues(*problem.graph), gradient))
            .value_or(*fault));
    return;
  }
}

}  // namespace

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
  const Example example =
      CornerOf(runner, step.use, {trace.TensorsOf(step.inputs), trace.TensorsOf(step.outputs)},
               kMostComparedElements);
  const Tensors& operands = example.operands;
  // A partner that gives a wrong shape has no plan, and has been reported.
  const absl::StatusOr<NodeRunner::Facts> facts =
      Guarded([&] { return runner.FactsOf(step.use, operands); });
  if (!facts.ok()) return std::nullopt;
  double flops = facts->flops;
  for (const Tensor& result : example.results) {
    if (HoldsFloats(result)) flops += kFlopsPerResult * static_cast<double>(result.size());
  }
  const bool plain_loops = flops <= kMaxReferenceFlops || runner.IsUserWritten(*step.use.node);
  const auto slow = [&](const Tensors& given) {
    return plain_loops ? runner.RunReference(step.use, given)
                       : runner.Run({step.use.node, step.use.gradients, true}, Widened(given));
  };
  const std::optional<Departure> departure = FirstDeparture(
      {example.results, slow(operands)}, tolerance, 16 * epsilon * scale, [&](uint64_t key) {
        Tensors moved = operands;
        for (size_t input = 0; input < moved.size(); ++input) {
          if (!facts->settings[input])
            moved[input] = Jittered(moved[input], RandomBits(key, input));
        }
        return Results{runner.Run(step.use, moved), slow(moved)};
      });
  if (!departure) return std::nullopt;
  Finding fault = trace.FindingAt(step, "engine_mismatch");
  Place(fault, departure->gap, departure->slow);
  fault.values = {trace.NameOf(step.outputs[departure->index])};
  fault.message = absl::StrCat("Its compiled kernels give ", Shown(*fault.got), " for ",
                               Quoted(fault.values[0]), At(fault), ", but the reference gives ",
                               Shown(*fault.expected), ".", kOurFault);
  fault.reproduction = Reproduce(trace, step);
  return fault;
}

void CheckPlans(const Trace& trace, CheckResult& result) {
  // Plans join unstable pieces, and so are held against a trace of the joined graph.
  Problem problem = *trace.problem;
  Graph stable = *problem.graph;
  if (!runtime::Stabilise(stable, problem.wrt)) return CheckPlansAgainst(trace, result);
  problem.graph = &stable;
  problem.leaves.resize(stable.value_count());
  const NodeRunner runner(stable, trace.runner->control(), trace.runner->backend());
  CheckPlansAgainst(Record(problem, runner), result);
}

}  // namespace flatgrad::debug
