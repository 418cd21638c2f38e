// The forward half of a trace. Bodies are entered by recursion, which the vocabulary has bounded.
#include <algorithm>

#include "ops/vocabulary/control_ops.h"
#include "ops/vocabulary/loop.h"
#include "runtime/debug/thrift.h"
#include "runtime/debug/trace.h"
#include "runtime/transform/values/value_names.h"

namespace flatgrad::debug {
namespace {

using runtime::Loop;

class Unroller {
 public:
  Unroller(const Problem& problem, const NodeRunner& runner)
      : trace_{&problem, &runner},
        runner_(runner),
        is_wrt_(runtime::Marked(*problem.graph, problem.wrt)) {}

  Trace Run() && {
    const Problem& problem = *trace_.problem;
    const Graph& graph = *problem.graph;
    const std::vector<bool> needed = graph.Ancestors(problem.ends);
    std::vector<ValueId> values(graph.value_count(), kNoValue);
    for (const Leaf& leaf : graph.leaves) {
      if (!needed[leaf.value]) continue;
      values[leaf.value] = AddValue(problem.leaves[leaf.value]);
      Name(values[leaf.value], graph, leaf.value);
    }
    RunNodes(graph, needed, -1, values);
    trace_.outermost = std::move(values);
    trace_.forward_steps = static_cast<int>(trace_.steps.size());
    return std::move(trace_);
  }

 private:
  // Where a node runs.
  struct Place {
    int site;
    int frame;
  };
  struct Mark {
    size_t steps, values, frames, long_loops;
  };

  Mark Now() const {
    return {trace_.steps.size(), trace_.values.size(), trace_.frames.size(),
            trace_.long_loops.size()};
  }
  void Forget(const Mark& since) {
    trace_.steps.resize(since.steps);
    trace_.values.resize(since.values);
    trace_.frames.resize(since.frames);
    trace_.long_loops.resize(since.long_loops);
  }

  ValueId AddValue(Tensor tensor, int producer = -1, bool varies = false) {
    trace_.values.push_back({.producer = producer, .varies = varies && HoldsFloats(tensor)});
    const auto value = static_cast<ValueId>(trace_.values.size()) - 1;
    trace_.Store(value, std::move(tensor));
    return value;
  }

  void Name(ValueId value, const Graph& scope, ValueId id) {
    Value& named = trace_.values[value];
    if (named.id == kNoValue) std::tie(named.scope, named.id) = std::pair(&scope, id);
    if (&scope == trace_.problem->graph && is_wrt_[id]) named.varies = HoldsFloats(named.tensor);
  }

  ValueIds Take(const Node& node, Step::Role role, Place place, ValueIds inputs) {
    ++steps_taken_;
    Step step{{&node}, role, place.site, place.frame, std::move(inputs)};
    bool varies = false;
    for (size_t input = 0; input < step.inputs.size() && !varies; ++input) {
      varies = Carries(trace_, step, input) && trace_.values[step.inputs[input]].varies;
    }
    const auto index = static_cast<int>(trace_.steps.size());
    Restore(trace_, step.inputs);
    for (Tensor& result : trace_.Run(step, trace_.TensorsOf(step.inputs))) {
      step.outputs.push_back(result ? AddValue(std::move(result), index, varies) : kNoValue);
    }
    trace_.steps.push_back(std::move(step));
    DropWhatIsCheap(trace_);
    return trace_.steps.back().outputs;
  }

  ValueIds Glue(const char* op, Place place, ValueIds inputs, int64_t output_count = 1) {
    const Node& node = runner_.Keep(
        {.name = trace_.sites[place.site].node->name, .op = op, .outputs = ValueIds(output_count)});
    return Take(node, Step::kGlue, place, std::move(inputs));
  }

  Place PlaceOf(const Node& node, int frame) {
    const int caller = frame < 0 ? -1 : trace_.frames[frame].site;
    const auto [site, added] = sites_.try_emplace({&node, caller}, trace_.sites.size());
    if (added) trace_.sites.push_back({&node, caller});
    return {site->second, frame};
  }

  void RunNodes(const Graph& graph, const std::vector<bool>& needed, int frame,
                std::vector<ValueId>& values) {
    for (const Node& node : graph.nodes) {
      if (!ProducesAny(node, needed)) continue;
      ValueIds operands;
      for (const ValueId input : node.inputs) {
        operands.push_back(input == kNoValue ? kNoValue : values[input]);
      }
      const ValueIds results = RunNode(node, PlaceOf(node, frame), operands);
      for (size_t index = 0; index < node.outputs.size(); ++index) {
        if (node.outputs[index] == kNoValue) continue;
        values[node.outputs[index]] = results[index];
        Name(results[index], graph, node.outputs[index]);
      }
    }
  }

  ValueIds RunNode(const Node& node, Place place, const ValueIds& operands) {
    std::optional<ValueIds> results;
    runtime::InNode(node, [&] { results = Enter(node, place, operands); });
    if (!results) return Take(node, Step::kNode, place, operands);
    Require(results->size() >= node.outputs.size(), Describe(node), " lists too many outputs");
    if (place.frame >= 0) return *results;
    // A body may hand back an operand, but each value of the graph has a gradient of its own.
    for (ValueId& result : *results) result = Glue("identity", place, {result})[0];
    return *results;
  }

  // The results of a node's body, or nothing if the node is to be one step.
  std::optional<ValueIds> Enter(const Node& node, Place place, const ValueIds& operands) {
    if (const Graph* function = runner_.Function(node.op)) {
      const bool is_partner = runner_.vocabulary().Resolve(node.op).value().order > 0;
      if (is_partner || runner_.OwnPartner(node) != nullptr) return std::nullopt;
      return Call(*function, place, operands);
    }
    if (runtime::BodiesOf(node.op, node.attrs).empty()) return std::nullopt;
    if (node.op == "if") {
      const std::string& body = node.attrs.at(IsTrue(operands[0]) ? "then" : "else").AsString();
      return Call(BodyNamed(runner_.vocabulary(), body), place,
                  {operands.begin() + 1, operands.end()});
    }
    const Mark start = Now();
    const Loop loop = Loop::Of(runner_.vocabulary(), *runtime::ControlOps().Find(node.op),
                               node.attrs, operands.size());
    std::optional<ValueIds> results = LoopSteps{*this, loop, place}.Run(operands);
    if (results) return results;
    Forget(start);
    if (steps_taken_ > kMaxUnrolledSteps)
      trace_.long_loops.push_back(static_cast<int>(start.steps));
    return std::nullopt;
  }

  const Tensor& OneElement(ValueId value) const {
    Require(value != kNoValue && trace_.values[value].tensor.size() == 1,
            "a condition or a limit must be one element");
    return trace_.values[value].tensor;
  }
  bool IsTrue(ValueId condition) const { return OneElement(condition).DoubleAt(0) != 0; }

  ValueIds Call(const Graph& function, Place place, const ValueIds& arguments,
                std::optional<int64_t> iteration = std::nullopt) {
    Require(function.LeavesOf(LeafKind::kInput).size() == arguments.size() &&
                std::ranges::count(arguments, kNoValue) == 0,
            "the operands do not match the inputs of function ", Quoted(function.name));
    trace_.frames.push_back({place.site, place.frame, &function, iteration});
    const int frame = static_cast<int>(trace_.frames.size()) - 1;
    if (runner_.vocabulary().HasOwnPartner(function)) return CallWhole(function, frame, arguments);
    std::vector<ValueId> values(function.value_count(), kNoValue);
    const ValueId* next = arguments.data();
    for (const Leaf& leaf : function.leaves) {
      values[leaf.value] = leaf.kind == LeafKind::kInput ? *next++ : AddValue(leaf.data);
      Name(values[leaf.value], function, leaf.value);
    }
    RunNodes(function, function.Ancestors(function.outputs), frame, values);
    ValueIds results;
    for (const ValueId output : function.outputs) results.push_back(values[output]);
    return results;
  }

  // A body that has a partner of its own is one step, named after it.
  ValueIds CallWhole(const Graph& function, int frame, const ValueIds& arguments) {
    const Node*& node = calls_[&function];
    if (node == nullptr) {
      node = &runner_.Keep({function.name, function.name, {}, ValueIds(function.outputs.size())});
    }
    const ValueIds results = Take(*node, Step::kNode, PlaceOf(*node, frame), arguments);
    for (size_t index = 0; index < results.size(); ++index)
      Name(results[index], function, function.outputs[index]);
    return results;
  }

  // The steps of runtime::RunLoop, as steps of the trace.
  struct LoopSteps {
    // Nothing for a loop that is too long, or that never runs: only the op knows its rows' types.
    std::optional<ValueIds> Run(const ValueIds& inputs) {
      const ValueIds operands(inputs.begin() + loop.first_operand, inputs.end());
      int64_t limit = loop.first_operand == 0 || inputs[0] == kNoValue
                          ? runtime::kNoLimit
                          : unroller.OneElement(inputs[0]).IntAt(0);
      for (const ValueId whole : absl::MakeSpan(operands).subspan(loop.carried, loop.scanned)) {
        Require(whole != kNoValue && unroller.trace_.values[whole].tensor.rank() > 0,
                "it scans a scalar");
        const int64_t rows = unroller.trace_.values[whole].tensor.shape()[0];
        limit = std::min(limit, rows);
        if (rows > kMaxUnrolledSteps) unroller.steps_taken_ += rows;
        if (rows == 0 || unroller.steps_taken_ > kMaxUnrolledSteps) return std::nullopt;
        scanned.push_back(unroller.Glue("unstack", place, {whole}, rows));
      }
      const ValueIds results = RunLoop(loop, limit, operands, *this);
      return is_unrolled ? std::optional(results) : std::nullopt;
    }

    ValueId Counter(int64_t index) {
      return unroller.AddValue(Tensor::FromInts({kInt64, {}}, {index}));
    }

    bool GoesOn(int64_t index, const ValueIds& arguments) {
      const bool has_room = ++unroller.steps_taken_ <= kMaxUnrolledSteps;
      if (has_room && loop.has_cond()) {
        const Mark start = unroller.Now();
        const bool holds =
            unroller.IsTrue(unroller.Call(*loop.cond.function, place, arguments, index)[0]);
        unroller.Forget(start);  // No gradient flows through a condition.
        if (!holds) return false;
      }
      // At the run's limit, the op itself words the refusal.
      is_unrolled = has_room && (index == 0 || index != unroller.runner_.control().max_iterations);
      return is_unrolled;
    }

    ValueId Row(size_t which, int64_t index) const { return scanned[which][index]; }

    ValueIds Body(int64_t index, const ValueIds& arguments) {
      return unroller.Call(*loop.body.function, place, arguments, index);
    }

    static void Collect(size_t /*which*/, ValueId row, std::vector<ValueId>& rows) {
      rows.push_back(row);
    }

    ValueId Stack(size_t /*which*/, const std::vector<ValueId>& rows) {
      return is_unrolled ? unroller.Glue("stack", place, {rows.begin(), rows.end()})[0] : kNoValue;
    }

    Unroller& unroller;
    const Loop& loop;
    Place place;
    std::vector<ValueIds> scanned;
    bool is_unrolled = false;  // It has started, and has not been given up.
  };

  Trace trace_;
  const NodeRunner& runner_;
  std::vector<bool> is_wrt_;
  absl::flat_hash_map<std::pair<const Node*, int>, int> sites_;
  absl::flat_hash_map<const Graph*, const Node*> calls_;
  int64_t steps_taken_ = 0;  // Forgotten ones too.
};

}  // namespace

Trace RecordForward(const Problem& problem, const NodeRunner& runner) {
  return Unroller(problem, runner).Run();
}

}  // namespace flatgrad::debug
