// The forward half of a trace. Bodies are entered by recursion, which the vocabulary has bounded.
#include <algorithm>

#include "runtime/debug/trace.h"

namespace flatgrad::debug {
namespace {

int64_t IntAttr(const Node& node, absl::string_view name, int64_t otherwise) {
  const Attr* attr = node.attrs.Find(name);
  if (attr == nullptr) return otherwise;
  return attr->type() == AttrType::kBool ? int64_t{attr->AsBool()} : attr->AsInt();
}

ValueIds Part(const ValueIds& values, int64_t begin, int64_t end) {
  Require(0 <= begin && begin <= end && end <= std::ssize(values), "it has too few inputs");
  return {values.begin() + begin, values.begin() + end};
}

void Extend(ValueIds& values, const ValueIds& more) {
  values.insert(values.end(), more.begin(), more.end());
}

class Unroller {
 public:
  Unroller(const Problem& problem, const NodeRunner& runner)
      : trace_{&problem, &runner}, runner_(runner), is_wrt_(problem.graph->value_count()) {
    for (const ValueId value : problem.wrt) is_wrt_[value] = true;
  }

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
    for (Tensor& result : trace_.Run(step, trace_.TensorsOf(step.inputs))) {
      step.outputs.push_back(result ? AddValue(std::move(result), index, varies) : kNoValue);
    }
    return trace_.steps.emplace_back(std::move(step)).outputs;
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
    const absl::Status status = Guarded([&] { results = Enter(node, place, operands); });
    if (!status.ok()) OrRefuse(Within(Describe(node), status));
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
    if (node.op != "if" && node.op != "while" && node.op != "scan") return std::nullopt;
    if (node.op == "if") {
      const ValueIds arguments = Part(operands, 1, std::ssize(operands));
      return Call(Body(node, IsTrue(operands[0]) ? "then" : "else"), place, arguments);
    }
    const Mark start = Now();
    std::optional<ValueIds> results = Loop(node, place, operands);
    if (results) return results;
    Forget(start);
    if (steps_taken_ > kMaxUnrolledSteps)
      trace_.long_loops.push_back(static_cast<int>(start.steps));
    return std::nullopt;
  }

  const Graph& Body(const Node& node, absl::string_view attr) const {
    const Graph* function = runner_.Function(node.attrs.at(attr).AsString());
    Require(function != nullptr, "attribute ", Quoted(attr), " names no function");
    return *function;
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
    if (runner_.OwnPartner({.op = function.name}) != nullptr)
      return CallWhole(function, frame, arguments);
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

  bool GoesOn(const Node& node, Place place, const ValueIds& arguments, int64_t iteration) {
    const Attr* cond = node.attrs.Find("cond");
    if (cond == nullptr || cond->AsString().empty()) return true;
    const Mark start = Now();
    const bool goes_on =
        IsTrue(Part(Call(Body(node, "cond"), place, arguments, iteration), 0, 1)[0]);
    Forget(start);  // No gradient flows through a condition.
    return goes_on;
  }

  // Nothing for a loop that is too long, or that never runs: only the op knows its rows' types.
  std::optional<ValueIds> Loop(const Node& node, Place place, const ValueIds& operands) {
    const bool is_scan = node.op == "scan";
    const int64_t first_captured = std::ssize(operands) - IntAttr(node, "captured", 0);
    const int64_t first_scanned = first_captured - (is_scan ? IntAttr(node, "scanned", 1) : 0);
    ValueIds carried = Part(operands, is_scan ? 0 : 1, first_scanned);
    const ValueIds captured = Part(operands, first_captured, std::ssize(operands));
    int64_t limit =
        is_scan || operands[0] == kNoValue ? INT64_MAX : OneElement(operands[0]).IntAt(0);
    std::vector<ValueIds> scanned;
    for (const ValueId whole : Part(operands, first_scanned, first_captured)) {
      Require(whole != kNoValue && trace_.values[whole].tensor.rank() > 0, "it scans a scalar");
      const int64_t rows = trace_.values[whole].tensor.shape()[0];
      limit = std::min(limit, rows);
      if (rows > kMaxUnrolledSteps) steps_taken_ += rows;
      if (rows == 0 || steps_taken_ > kMaxUnrolledSteps) return std::nullopt;
      scanned.push_back(Glue("unstack", place, {whole}, rows));
    }
    std::vector<ValueIds> collected;
    int64_t iteration = 0;
    for (; iteration < limit; ++iteration) {
      if (++steps_taken_ > kMaxUnrolledSteps) return std::nullopt;
      ValueIds arguments;
      if (IntAttr(node, "counter", 0) != 0) {
        arguments.push_back(AddValue(Tensor::FromInts({kInt64, {}}, {iteration})));
      }
      Extend(arguments, carried);
      for (const ValueIds& rows : scanned) arguments.push_back(rows[iteration]);
      Extend(arguments, captured);
      if (!GoesOn(node, place, arguments, iteration)) break;
      // The op itself words the refusal.
      if (iteration > 0 && iteration == runner_.control().max_iterations) return std::nullopt;
      const ValueIds results = Call(Body(node, "body"), place, arguments, iteration);
      carried = Part(results, 0, std::ssize(carried));
      collected.resize(results.size() - carried.size());
      for (size_t index = 0; index < collected.size(); ++index) {
        collected[index].push_back(results[carried.size() + index]);
      }
    }
    if (iteration == 0) return std::nullopt;
    for (ValueIds& rows : collected) Extend(carried, Glue("stack", place, std::move(rows)));
    return carried;
  }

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
