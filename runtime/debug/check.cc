#include "runtime/debug/check.h"

#include <atomic>

#include "absl/strings/strip.h"
#include "base/threads.h"
#include "base/wording.h"
#include "ops/vocabulary/call_limits.h"
#include "runtime/debug/checks.h"
#include "runtime/execute/sessions/request.h"
#include "runtime/execute/sessions/session_evaluator.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad {
namespace debug {
namespace {

std::vector<ValueId> ChooseWrt(const Graph& graph, const CheckOptions& options,
                               const std::vector<bool>& needed, const NamedTensors& inputs) {
  if (!options.wrt.empty()) {
    return runtime::KeepFloats(
        graph, runtime::FindValues(graph, options.wrt), options.wrt, &inputs,
        runtime::SessionEvaluator(0, {.max_iterations = options.max_iterations}));
  }
  std::vector<ValueId> wrt = runtime::ChooseTrainable(graph, {}, {});
  if (!wrt.empty()) return wrt;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.kind != LeafKind::kInput || !needed[leaf.value]) continue;
    if (HoldsFloats(runtime::Feed(graph, {&leaf}, inputs)[0])) wrt.push_back(leaf.value);
  }
  return wrt;
}

void ChooseUpstreams(const CheckOptions& options, NamedTensors inputs, Problem& problem) {
  Graph seeded = *problem.graph;
  const std::vector<runtime::Seed> seeds = runtime::AppendUpstreams(
      seeded, problem.ends, options.upstreams, &inputs, {.max_iterations = options.max_iterations});
  problem.ends.clear();
  const Leaf* leaf = &seeded.leaves[problem.graph->leaves.size()];  // One was added for each seed.
  for (const runtime::Seed& seed : seeds) {
    problem.ends.push_back(seed.value);
    problem.upstreams.push_back(inputs.at(seeded.NameOf(leaf++->value)));
  }
}

// Each dumped gradient needs one of ours. An array that has a leaf's name but not its value may be
// one too.
void AddDumpedGradients(const NamedTensors& dumps, const std::vector<bool>& needed,
                        Problem& problem) {
  for (const auto& [name, array] : dumps) {
    absl::string_view stem = name;
    const bool has_suffix = absl::ConsumeSuffix(&stem, ".grad");
    const ValueId value = problem.graph->Find(stem);
    if (value == kNoValue || !needed[value] || !HoldsFloats(array)) continue;
    const Tensor& leaf = problem.leaves[value];
    if (has_suffix || (HoldsFloats(leaf) && !array.Cast(leaf.dtype()).Identical(leaf))) {
      problem.wrt.push_back(value);
    }
  }
  problem.wrt = runtime::Distinct(problem.wrt);
}

Problem ProblemOf(const Graph& graph, const std::vector<ValueId>& ends, const NamedTensors& inputs,
                  const CheckOptions& options) {
  Problem problem{&graph, Tensors(graph.value_count()), ends};
  runtime::Vocabulary(graph).Check(graph.Ancestors(ends));
  runtime::CheckCalls(graph, /*order=*/1);  // Node by node, no single plan would pass a limit.
  if (options.upstreams.empty()) {
    const std::vector<TensorType> types =
        runtime::SessionEvaluator(0, {.max_iterations = options.max_iterations})
            .TypesOf(graph, ends, inputs);
    problem.ends.clear();
    for (size_t index = 0; index < ends.size(); ++index) {
      if (IsFloat(types[index].dtype)) problem.ends.push_back(ends[index]);
    }
    if (problem.ends.empty() && !options.needs_floats) problem.ends = ends;
    Require(!problem.ends.empty(), "there is no float among ",
            QuotedList(runtime::NamesOf(graph, ends)), ", and only floats have gradients.");
  } else {
    ChooseUpstreams(options, inputs, problem);
  }
  const std::vector<bool> needed = graph.Ancestors(problem.ends);
  problem.wrt = ChooseWrt(graph, options, needed, inputs);
  std::vector<const Leaf*> leaves;
  for (const Leaf& leaf : graph.leaves) {
    if (needed[leaf.value]) leaves.push_back(&leaf);
  }
  const Tensors tensors = runtime::Feed(graph, leaves, inputs);
  for (size_t index = 0; index < leaves.size(); ++index) {
    problem.leaves[leaves[index]->value] = tensors[index];
  }
  AddDumpedGradients(options.against, needed, problem);
  problem.is_thrifty = options.against.empty();
  return problem;
}

// The findings of those checks that must see a step's tensors before the trace lets go of them.
struct StepFindings {
  void Inspect(const Trace& trace, absl::Span<const int> steps) {
    partners.resize(trace.forward_steps);
    stuck.resize(trace.forward_steps);
    kernels.resize(trace.steps.size());
    runtime::ForEachInParallel(2 * steps.size(), [&](size_t task) {
      const int index = steps[task / 2];
      const Step& step = trace.steps[index];
      if (task % 2 == 0) {
        if (auto fault = CheckKernel(trace, step))
          kernels[index] = std::make_unique<Finding>(*std::move(fault));
      } else if (index < trace.forward_steps) {
        partners[index] = CheckPartner(trace, index);
        stuck[index] = DescribeStuck(trace, index);
      } else if (!differs_under_ieee && DiffersUnderIeee(trace, step)) {
        differs_under_ieee = true;
      }
    });
  }

  std::vector<PartnerOutcome> partners;
  std::vector<std::string> stuck;
  std::vector<std::unique_ptr<Finding>> kernels;
  std::atomic<bool> differs_under_ieee = false;
};

CheckResult CheckAll(const Problem& problem, const CheckOptions& options) {
  const NodeRunner runner(*problem.graph, {.max_iterations = options.max_iterations},
                          *options.backend);
  StepFindings found;
  const Trace trace = Record(problem, runner, std::bind_front(&StepFindings::Inspect, &found));
  CheckResult result;
  if (!options.against.empty()) CheckAgainst(trace, options.against, options.tolerance, result);
  if (!FindNonFinite(trace, result) && found.differs_under_ieee)
    FindIeeeNan(trace, options.ieee, result);
  const SiteVerdicts verdicts = ReportPartners(trace, std::move(found.partners), result);
  std::vector<bool> told(trace.sites.size());
  for (const std::unique_ptr<Finding>& fault : found.kernels) {
    if (!fault || told[fault->picture_node]) continue;
    told[fault->picture_node] = true;
    result.faults.push_back(std::move(*fault));
  }
  // After a fault, the plans may be refused, or differ for that very reason.
  if (result.faults.empty()) CheckPlans(trace, result);
  CheckHealth(trace, found.stuck, result);
  FindFloat16Overflow(trace, result.warnings);
  result.picture = Draw(trace, verdicts);
  return result;
}

}  // namespace

}  // namespace debug

absl::StatusOr<CheckResult> Check(const Graph& graph, const std::vector<ValueId>& ends,
                                  const NamedTensors& inputs, const CheckOptions& options) {
  return Guarded(
      [&] { return debug::CheckAll(debug::ProblemOf(graph, ends, inputs, options), options); });
}

}  // namespace flatgrad
