#include "io/models/samediff/dataflow/loops.h"

#include <map>

#include "io/models/samediff/dataflow/frames.h"

namespace flatgrad::importers::samediff {
namespace {

struct Loop {
  std::string name;
  ValueId predicate = kNoValue;
  ValueIds carried;
  ValueIds next;
  ValueIds last;
};

bool Copies(const Node& node) {
  return node.op == "identity" || node.op == kAfterOp || node.op == kEnterOp;
}

class LoopCutter {
 public:
  LoopCutter(Graph& draft, const std::vector<ValueId>& originals)
      : draft_(draft), originals_(originals), producers_(draft.Producers()) {}

  void Cut() {
    for (Node& node : draft_.nodes) {
      if (node.op == kMergeOp) CutMerge(node);
    }
    for (Node& node : draft_.nodes) {
      if (node.op == kExitOp) Reconnect(node);
      if (node.op == kEnterOp || node.op == kNextOp)
        node = {node.name, "identity", node.inputs, node.outputs};
    }
    for (auto& [frame, loop] : loops_) {
      if (loop.predicate == kNoValue) continue;
      ValueIds inputs = {loop.predicate};
      inputs.insert(inputs.end(), loop.carried.begin(), loop.carried.end());
      inputs.insert(inputs.end(), loop.next.begin(), loop.next.end());
      draft_.nodes.push_back({loop.name, kLoopOp, std::move(inputs), loop.last});
    }
  }

 private:
  const Node* Producer(ValueId value, absl::string_view op) const {
    const int node = producers_[value];
    return node >= 0 && draft_.nodes[node].op == op ? &draft_.nodes[node] : nullptr;
  }

  // A loop variable is merge(enter, next_iteration).
  void CutMerge(Node& merge) {
    const ValueId value = merge.outputs[0];
    if (Producer(merge.inputs[0], kNextOp) != nullptr) std::swap(merge.inputs[0], merge.inputs[1]);
    const Node* enter = Producer(merge.inputs[0], kEnterOp);
    if (merge.inputs[1] == value) {  // SameDiff's own loops leave such a counter behind.
      merge = {merge.name, "identity", {merge.inputs[0]}, {value}};
    } else if (Producer(merge.inputs[1], kNextOp) == nullptr) {
      return;
    } else if (enter == nullptr) {
      merge = {merge.name, LackingOp(kMergeOp, "of a next_iteration and no enter"), {}, {value}};
    } else {
      Loop& loop = loops_[enter->attrs.at("frame").AsInt()];
      variables_[value] = {&loop, loop.carried.size()};
      loop.carried.push_back(value);
      loop.next.push_back(merge.inputs[1]);
      loop.last.push_back(draft_.AddUnique(draft_.NameOf(value) + "/last"));
      merge = {merge.name, kCarriedOp, {merge.inputs[0]}, {value}, {{"loop", loop.carried[0]}}};
    }
  }

  // An exit reads the false side of a switch on a loop variable and its loop's predicate.
  void Reconnect(Node& exit) {
    const ValueId leaving = originals_[exit.inputs[0]];
    const Node* fork = Producer(leaving, kSwitchOp);
    const auto found = fork != nullptr && fork->outputs[0] == leaving
                           ? variables_.find(originals_[fork->inputs[0]])
                           : variables_.end();
    if (found != variables_.end()) {
      const auto [loop, index] = found->second;
      if (loop->predicate == kNoValue) {
        loop->predicate = fork->inputs[1];
        loop->name = exit.name;
      }
      if (originals_[loop->predicate] == originals_[fork->inputs[1]]) {
        exit = {exit.name, "identity", {loop->last[index]}, exit.outputs};
        return;
      }
    }
    exit = {exit.name, LackingOp(kExitOp, "that does not end a loop"), {}, exit.outputs};
  }

  Graph& draft_;
  const std::vector<ValueId>& originals_;
  const std::vector<int> producers_;
  std::map<int64_t, Loop> loops_;                                     // By frame.
  absl::flat_hash_map<ValueId, std::pair<Loop*, size_t>> variables_;  // By the merge's value.
};

}  // namespace

std::vector<ValueId> Originals(const Graph& draft) {
  const std::vector<int> producers = draft.Producers();
  std::vector<ValueId> originals(draft.value_count(), kNoValue);
  std::vector<ValueId> chain;
  for (ValueId start = 0; start < draft.value_count(); ++start) {
    ValueId value = start;
    while (originals[value] == kNoValue) {
      originals[value] = value;  // Which also ends a cycle of copies.
      chain.push_back(value);
      const int node = producers[value];
      if (node >= 0 && Copies(draft.nodes[node])) value = draft.nodes[node].inputs[0];
    }
    for (const ValueId copy : chain) originals[copy] = originals[value];
    chain.clear();
  }
  return originals;
}

void CutLoops(Graph& draft, const std::vector<ValueId>& originals) {
  LoopCutter(draft, originals).Cut();
}

}  // namespace flatgrad::importers::samediff
