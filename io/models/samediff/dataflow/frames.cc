// In dataflow a value is live or dead. Here each gets a guard: the conditions under which it is
// live. A switch adds one, and a merge or the end of a loop takes it away again, by wrapping all
// that has that condition in functions. Nodes are placed in dependency order, so what is nested
// is a single node by the time that its surroundings are wrapped.
#include "io/models/samediff/dataflow/frames.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "absl/container/inlined_vector.h"
#include "base/one_of.h"
#include "base/refusal.h"
#include "graph/metadata.h"
#include "graph/topological_order.h"
#include "io/models/kit/outline.h"
#include "io/models/samediff/dataflow/loops.h"

namespace flatgrad::importers::samediff {
namespace {

constexpr size_t kMaxConditions = 64;      // A branch takes one, and a loop two.
constexpr int64_t kMaxCopiesPerNode = 16;  // A node in well-formed frames is copied once or twice.

struct Condition {
  enum Kind : uint8_t { kFalse, kTrue, kInLoop };

  ValueId value;  // A predicate, or a loop's first variable.
  Kind kind;

  auto operator<=>(const Condition&) const = default;
  Condition Opposite() const { return {value, kind == kTrue ? kFalse : kTrue}; }
};
using Guard = absl::InlinedVector<Condition, 2>;  // Sorted.

bool Holds(const Guard& guard, Condition condition) {
  return std::ranges::binary_search(guard, condition);
}

Guard Joined(const Guard& a, const Guard& b) {
  Guard both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  if (both.size() > kMaxConditions) {
    Refuse("its branches and loops nest too deeply: a value is under more than ", kMaxConditions,
           " conditions, where a loop counts as two");
  }
  return both;
}

Guard Without(const Guard& guard, const Guard& dropped) {
  Guard rest;
  std::ranges::set_difference(guard, dropped, std::back_inserter(rest));
  return rest;
}

bool InLoop(const Guard& guard) {
  return std::ranges::count(guard, Condition::kInLoop, &Condition::kind) > 0;
}

// The merges that end one branching.
struct Branching {
  std::string name;
  ValueIds results[2];  // If true, and if false.
  ValueIds outputs;
};

class Structurer {
 public:
  explicit Structurer(Draft& draft) : graph_(draft.graph), originals_(Originals(graph_)) {
    CutLoops(graph_, originals_);
    SortTopologically(graph_);
    unplaced_ = std::exchange(graph_.nodes, {});
    copies_left_ = kMaxCopiesPerNode * (std::ssize(unplaced_) + graph_.value_count());
    Grow();
    // A function's own constants can decide shapes. Floats may get a gradient, and the key is fed.
    for (const Leaf& leaf : graph_.leaves) {
      if (leaf.kind != LeafKind::kConstant || IsFloat(leaf.data.dtype())) continue;
      if (leaf.value != draft.random_key.id) constants_[leaf.value] = leaf;
    }
  }

  void Run() {
    PlaceAll();
    ChooseOutputs();
    KeepOutermost();
  }

 private:
  void Grow() {
    const int count = graph_.value_count();
    producers_.resize(count, -1);
    guards_.resize(count);
    asserts_.resize(count);
  }

  ValueId Fresh(ValueId beside, absl::string_view part) {
    const ValueId value = graph_.AddUnique(absl::StrCat(graph_.NameOf(beside), "/", part));
    Grow();
    return value;
  }

  Guard GuardOf(absl::Span<const ValueId> values) const {
    Guard guard;
    for (const ValueId value : values) {
      if (value != kNoValue) guard = Joined(guard, guards_[value]);
    }
    return guard;
  }

  bool Asserts(absl::Span<const ValueId> values) const {
    return std::ranges::any_of(values, [&](ValueId x) { return x != kNoValue && asserts_[x]; });
  }

  void Place(Node node, const Guard& guard, bool asserts = false) {
    asserts = asserts || node.op == "assert" || Asserts(node.inputs);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      producers_[output] = static_cast<int>(graph_.nodes.size());
      guards_[output] = guard;
      asserts_[output] = asserts;
    }
    graph_.nodes.push_back(std::move(node));
  }

  // Merges wait until nothing else is ready. Those that then share a predicate and a guard become
  // one `if`, the innermost first; none of them can depend on another.
  void PlaceAll() {
    std::vector<std::vector<int>> readers(graph_.value_count());
    std::vector<bool> produced(graph_.value_count());
    std::vector<int> missing(unplaced_.size());
    std::deque<int> ready;
    for (int index = 0; index < std::ssize(unplaced_); ++index) {
      for (const ValueId input : unplaced_[index].inputs) {
        if (input == kNoValue || !produced[input]) continue;
        readers[input].push_back(index);
        ++missing[index];
      }
      if (missing[index] == 0) ready.push_back(index);
      for (const ValueId output : unplaced_[index].outputs) {
        if (output != kNoValue) produced[output] = true;
      }
    }
    for (size_t announced = 0; !ready.empty() || !branchings_.empty();) {
      if (ready.empty()) {
        const auto next = branchings_.extract(std::prev(branchings_.end()));
        const auto& [depth, predicate, guard] = next.key();
        PlaceIf(predicate, guard, next.mapped());
      } else {
        Visit(std::move(unplaced_[ready.front()]));
        ready.pop_front();
      }
      for (; announced < graph_.nodes.size(); ++announced) {
        for (const ValueId output : graph_.nodes[announced].outputs) {
          if (output == kNoValue || output >= std::ssize(readers)) continue;
          for (const int reader : readers[output]) {
            if (--missing[reader] == 0) ready.push_back(reader);
          }
        }
      }
    }
  }

  void Visit(Node node) {
    Guard guard = GuardOf(node.inputs);
    if (node.op == kMergeOp) return VisitMerge(node, guard);
    if (node.op == kLoopOp) return PlaceWhile(node, guard);
    if (node.op == kAfterOp) return PlaceAfter(node, node.outputs[0], guard);
    if (node.op == kSwitchOp) {
      for (const Condition::Kind kind : {Condition::kFalse, Condition::kTrue}) {
        const Condition condition = {originals_[node.inputs[1]], kind};
        PlaceAfter(node, node.outputs[kind], Joined(guard, {condition}));
        gates_[node.outputs[kind]] = condition;
      }
      return;
    }
    if (node.op == kCarriedOp) {
      const auto loop = static_cast<ValueId>(node.attrs.at("loop").AsInt());
      guard = Joined(guard, {{loop, Condition::kInLoop}});
    }
    Place(std::move(node), guard);
  }

  // The node's first input, after those of the others that can fail.
  void PlaceAfter(const Node& node, ValueId output, const Guard& guard) {
    ValueIds inputs = {node.inputs[0]};
    for (const ValueId awaited : absl::MakeConstSpan(node.inputs).subspan(1)) {
      if (asserts_[awaited]) inputs.push_back(awaited);
    }
    const char* const op = inputs.size() > 1 ? kAfterOp : "identity";
    Place({node.name, op, std::move(inputs), {output}}, guard);
  }

  // `x`, or an error unless the condition holds.
  void PlaceCheck(const std::string& name, Condition condition, ValueId x, ValueId output,
                  const char* message, const Guard& guard) {
    ValueId holds = condition.value;
    if (condition.kind == Condition::kFalse) {
      holds = Fresh(output, "live");
      Place({name, "boolean_not", {condition.value}, {holds}}, guards_[condition.value]);
    }
    Place({name, "assert", {holds, x}, {output}, {{"message", message}}}, guard);
  }

  void PlaceUnsupported(const Node& node, absl::string_view op, absl::string_view detail) {
    Place({node.name, LackingOp(op, detail), {}, node.outputs}, {});
  }

  void VisitMerge(const Node& node, const Guard& both) {
    Guard sides[2];
    for (const int side : {0, 1}) {
      sides[side] = Without(guards_[node.inputs[side]], guards_[node.inputs[1 - side]]);
    }
    Guard deciding;
    for (const Condition condition : sides[0]) {
      if (condition.kind != Condition::kInLoop && Holds(sides[1], condition.Opposite())) {
        deciding.push_back(condition);
      }
    }
    if (deciding.size() == 1) {
      const ValueId predicate = deciding[0].value;
      const Guard guard =
          Without(both, {{predicate, Condition::kFalse}, {predicate, Condition::kTrue}});
      Branching& branching = branchings_[{guard.size(), predicate, guard}];
      const int if_true = deciding[0].kind == Condition::kTrue ? 0 : 1;
      if (branching.outputs.empty()) branching.name = node.name;
      branching.results[0].push_back(node.inputs[if_true]);
      branching.results[1].push_back(node.inputs[1 - if_true]);
      branching.outputs.push_back(node.outputs[0]);
      return;
    }
    // Older files have no control inputs, so a branch that is made of constants is always live.
    const Guard extra = Joined(sides[0], sides[1]);
    if (extra.size() == 1 && !InLoop(extra)) {
      PlaceCheck(node.name, extra[0].Opposite(), node.inputs[sides[0].empty() ? 0 : 1],
                 node.outputs[0],
                 "both inputs of this merge are live, and the file does not say which to take",
                 Without(both, extra));
    } else {
      PlaceUnsupported(
          node, kMergeOp,
          extra.empty() ? "of two live inputs (the file lacks the control inputs that choose one)"
                        : "of inputs that no one predicate chooses between");
    }
  }

  // Adds two functions for the node, which compute `results` through values that are `inside`. Both
  // take the parameters, and then the values that either reads from outside, which become the
  // node's last operands. Returns the count of those.
  int64_t AddFunctions(Node& node, ValueId beside, const ValueIds& parameters,
                       const ValueIds (&results)[2], absl::FunctionRef<bool(ValueId)> inside) {
    Piece pieces[] = {{parameters, results[0]}, {parameters, results[1]}};
    std::set<ValueId> captured;
    for (Piece& piece : pieces) {
      for (const ValueId value : Gather(graph_, producers_, inside, piece)) {
        if (const auto held = constants_.find(value); held != constants_.end()) {
          piece.leaves.push_back(held->second);
        } else {
          captured.insert(value);
        }
      }
    }
    node.inputs.insert(node.inputs.end(), captured.begin(), captured.end());
    const auto parts = node.op == "if" ? std::array{"then", "else"} : std::array{"cond", "body"};
    for (const int index : {0, 1}) {
      pieces[index].inputs.insert(pieces[index].inputs.end(), captured.begin(), captured.end());
      Graph& function = graph_.functions.emplace_back(Extract(graph_, pieces[index]));
      function.name = graph_.NameOf(Fresh(beside, parts[index]));
      node.attrs.Set(parts[index], function.name);
      copies_left_ -= function.value_count();
      Require(copies_left_ >= 0, "its branches and loops share so many nodes that the graph would ",
              "grow over ", kMaxCopiesPerNode, " times");
    }
    return std::ssize(captured);
  }

  void PlaceIf(ValueId predicate, const Guard& guard, const Branching& branching) {
    Node node = {branching.name, "if", {predicate}, branching.outputs};
    AddFunctions(node, branching.outputs[0], {}, branching.results, [&](ValueId value) {
      return Holds(guards_[value], {predicate, Condition::kTrue}) ||
             Holds(guards_[value], {predicate, Condition::kFalse});
    });
    Place(std::move(node), guard, Asserts(branching.results[0]) || Asserts(branching.results[1]));
  }

  void PlaceWhile(const Node& loop, const Guard& all) {
    const auto* const first_next = loop.inputs.end() - loop.outputs.size();
    const ValueIds carried(loop.inputs.begin() + 1, first_next);
    const Condition in_loop = {carried[0], Condition::kInLoop};
    const Condition in_body = {originals_[loop.inputs[0]], Condition::kTrue};
    const Guard guard = Without(all, Joined({in_loop}, {in_body}));
    for (const Condition condition : guard) {
      if (!Holds(guards_[condition.value], in_loop)) continue;
      return PlaceUnsupported(loop, kLoopOp, "with a branch or a loop in it that does not end");
    }
    Node node = {loop.name, "while", {kNoValue}, loop.outputs};  // With no limit.
    for (const ValueId x : carried) node.inputs.push_back(graph_.nodes[producers_[x]].inputs[0]);
    const int64_t captured = AddFunctions(
        node, carried[0], carried, {{loop.inputs[0]}, {first_next, loop.inputs.end()}},
        [&](ValueId x) { return Holds(guards_[x], in_loop) || Holds(guards_[x], in_body); });
    node.attrs.Set("captured", captured);
    Place(std::move(node), guard, Asserts(loop.inputs));
  }

  // What is only sometimes live is no output. An assertion is one, and true where it is dead.
  void ChooseOutputs() {
    std::erase_if(graph_.outputs, [&](ValueId value) {
      if (guards_[value].empty()) return false;
      if (InLoop(guards_[value]) || graph_.nodes[producers_[value]].op != "assert") return true;
      Unguard(value);
      return false;
    });
  }

  void Unguard(ValueId assertion) {
    const Tensor yes = Tensor::Scalar(kBool, 1);
    const ValueId passed = graph_.AppendLeaf(LeafKind::kConstant, "true", yes);
    constants_[passed] = graph_.leaves.back();
    ValueId value = Fresh(assertion, "live");
    producers_[value] = producers_[assertion];
    guards_[value] = guards_[assertion];
    graph_.nodes[producers_[value]].outputs = {value};
    while (value != assertion) {
      const Condition innermost = std::ranges::max(
          guards_[value], {}, [&](Condition condition) { return guards_[condition.value].size(); });
      const Guard guard = Without(guards_[value], {innermost});
      Branching branching = {graph_.nodes[producers_[value]].name,
                             {{value}, {passed}},
                             {guard.empty() ? assertion : Fresh(assertion, "live")}};
      if (innermost.kind == Condition::kFalse)
        std::swap(branching.results[0], branching.results[1]);
      PlaceIf(innermost.value, guard, branching);
      value = branching.outputs[0];
    }
  }

  // A branch's values stay in the graph, so that they can be asked for, but a loop's cannot.
  void KeepOutermost() {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      const ValueId value = std::ranges::max(node.outputs);
      const Guard guard = guards_[value];
      if (InLoop(guard)) continue;
      for (const ValueId output : node.outputs) {
        if (output == kNoValue || guard.empty()) continue;
        absl::StrAppend(&graph_.metadata[metadata::kBranchCopies], graph_.NameOf(output), "\n");
      }
      const auto gate = gates_.find(value);
      if (gate == gates_.end()) {
        graph_.nodes.push_back(std::move(node));
      } else {
        PlaceCheck(node.name, gate->second, node.inputs[0], value,
                   "the value is in a branch that is not taken", guard);
      }
    }
  }

  Graph& graph_;
  const std::vector<ValueId> originals_;
  std::vector<Node> unplaced_;
  absl::flat_hash_map<ValueId, Leaf> constants_;   // Those that a function holds a copy of.
  absl::flat_hash_map<ValueId, Condition> gates_;  // The outputs of switches.
  std::map<std::tuple<size_t, ValueId, Guard>, Branching> branchings_;
  int64_t copies_left_ = 0;
  // For each value.
  std::vector<int> producers_;
  std::vector<Guard> guards_;
  std::vector<bool> asserts_;  // Whether computing it checks an assertion.
};

}  // namespace

void ReplaceFrames(Draft& draft) {
  const auto is_flow = [](const Node& node) {
    return IsOneOf(node.op, {kSwitchOp, kMergeOp, kEnterOp, kExitOp, kNextOp, kAfterOp});
  };
  if (std::ranges::any_of(draft.graph.nodes, is_flow)) Structurer(draft).Run();
}

}  // namespace flatgrad::importers::samediff
