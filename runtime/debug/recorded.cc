#include "runtime/debug/recorded.h"

#include "runtime/debug/checks.h"
#include "runtime/debug/comparison.h"
#include "runtime/debug/thrift.h"

namespace flatgrad::debug {
namespace {

// Its nodes are those of the recorded calls, in their order. Sums are the debugger's own.
class Replayer final : public NodeRunner {
 public:
  Replayer(const Graph& graph, const RecordedRun& run)
      : NodeRunner(graph, {}), first_(graph.nodes.data()), run_(run) {}

  const Node& sum() const { return sum_; }

  bool IsUserWritten(const Node& node) const override { return IsJudged(node); }
  bool IsJudged(const Node& node) const override { return CallOf(node).is_judged; }
  bool Carries(const Node& node, size_t input) const override {
    return CallOf(node).carries[input];
  }
  ops::Flat FlatOf(const Node& node) const override { return CallOf(node).flat; }
  bool WritesInfinity(const Node& node) const override {
    return &node != &sum_ && CallOf(node).writes_infinity;
  }
  Facts FactsOf(const Use& /*use*/, absl::Span<const Tensor> operands) const override {
    return {.settings = std::vector<bool>(operands.size())};
  }
  Tensors Run(const Use& use, absl::Span<const Tensor> operands) const override {
    if (use.node == &sum_) return NodeRunner::Run(use, operands);
    return run_.run(static_cast<int>(use.node - first_), use.gradients, operands);
  }

 private:
  const RecordedRun::Call& CallOf(const Node& node) const { return run_.calls[&node - first_]; }

  const Node* first_;
  const RecordedRun& run_;
  const Node sum_{.name = "sum", .op = "mergeadd", .outputs = {0}};
};

// Gives `ids` the graph's value for each forward array.
Graph GraphOf(const RecordedRun& run, std::vector<ValueId>& ids) {
  Graph graph;
  for (const RecordedRun::Array& array : run.arrays) {
    ids.push_back(array.gradient_of == kNoValue ? graph.AddUnique(array.name) : kNoValue);
  }
  for (const ValueId input : run.inputs) graph.leaves.push_back({.value = ids[input]});
  for (const RecordedRun::Call& call : run.calls) {
    Node node{.name = call.name, .op = call.op, .origin = std::make_shared<Origin>(call.origin)};
    for (const ValueId input : call.inputs) node.inputs.push_back(ids[input]);
    for (const ValueId output : call.outputs) node.outputs.push_back(ids[output]);
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

void AddStep(Step step, Trace& trace) {
  for (const ValueId output : step.outputs) {
    if (output != kNoValue) trace.values[output].producer = static_cast<int>(trace.steps.size());
  }
  trace.steps.push_back(std::move(step));
}

Trace TraceOf(const RecordedRun& run, absl::Span<const ValueId> ids, const Problem& problem,
              const Replayer& runner) {
  Trace trace{&problem, &runner};
  for (ValueId index = 0; index < std::ssize(run.arrays); ++index) {
    const RecordedRun::Array& array = run.arrays[index];
    const bool is_gradient = array.gradient_of != kNoValue;
    trace.values.push_back(
        {.tensor = Absent(array.type, [&run, index] { return run.fetch(index); }),
         .summary = array.summary,
         .scope = problem.graph,
         .id = ids[is_gradient ? array.gradient_of : index],
         .is_gradient = is_gradient,
         .gradient = array.gradient});
    if (!is_gradient) trace.outermost.push_back(index);
  }
  for (const RecordedRun::Call& call : run.calls) {
    const Node* node = &problem.graph->nodes[trace.forward_steps];
    trace.sites.push_back({node});
    AddStep({{node}, Step::kNode, trace.forward_steps++, -1, call.inputs, call.outputs}, trace);
  }
  for (const auto& [call, is_sum, inputs, outputs] : run.backward) {
    Step step{{&runner.sum()}, Step::kSum, call, -1, inputs, outputs};
    if (!is_sum) {
      step.use.node = trace.sites[call].node;
      step.role = Step::kNode;
      for (const ValueId output : outputs) step.use.gradients.push_back(output != kNoValue);
      const ValueIds& operands = run.calls[call].inputs;
      step.inputs.insert(step.inputs.begin(), operands.begin(), operands.end());
      trace.steps[call].partner = static_cast<int>(trace.steps.size());
    }
    AddStep(std::move(step), trace);
  }
  return trace;
}

Finding FaultOf(const Trace& trace, const Step& step, const RecordedRun::Departure& departure) {
  Finding fault = WrongGradientAt(trace, step, departure.input);
  fault.pattern = departure.pattern;
  if (!departure.element) {
    fault.message = departure.words;
    return fault;
  }
  Place(fault,
        {.element = *departure.element, .got = departure.got, .expected = departure.expected},
        trace.values[step.inputs[departure.input]].tensor);
  absl::StrAppend(&fault.message, " is ", Shown(departure.got), At(fault), ", but should be ",
                  Shown(departure.expected), ". ", departure.words);
  return fault;
}

void AddEnginesVerdicts(const RecordedRun& run, const Trace& trace, SiteVerdicts& verdicts,
                        CheckResult& result) {
  for (int index = 0; index < trace.forward_steps; ++index) {
    const RecordedRun::Call& call = run.calls[index];
    verdicts[index].resize(call.inputs.size());
    for (const int input : call.right) verdicts[index][input] = Verdict::kRight;
    for (const RecordedRun::Departure& departure : call.departures) {
      verdicts[index][departure.input] = Verdict::kWrong;
      result.faults.push_back(FaultOf(trace, trace.steps[index], departure));
    }
    result.verdicts.right += std::ssize(call.right);
    result.verdicts.wrong += std::ssize(call.departures);
  }
}

}  // namespace

CheckResult CheckRecorded(const RecordedRun& run) {
  std::vector<ValueId> ids;
  const Graph graph = GraphOf(run, ids);
  Problem problem{&graph};
  for (const ValueId end : run.ends) problem.ends.push_back(ids[end]);
  for (const ValueId value : run.wrt) problem.wrt.push_back(ids[value]);
  const Replayer runner(graph, run);
  const Trace trace = TraceOf(run, ids, problem, runner);
  CheckResult result;
  FindNonFinite(trace, result);
  SiteVerdicts verdicts = CheckPartners(trace, result);
  AddEnginesVerdicts(run, trace, verdicts, result);
  if (run.is_whole) {
    std::vector<std::string> stuck;
    for (int step = 0; step < trace.forward_steps; ++step)
      stuck.push_back(DescribeStuck(trace, step));
    CheckHealth(trace, stuck, result);
  }
  result.picture = Draw(trace, verdicts);
  for (Finding& fault : result.faults)
    fault.reproduction = nullptr;  // Only the engine could run it.
  return result;
}

}  // namespace flatgrad::debug
