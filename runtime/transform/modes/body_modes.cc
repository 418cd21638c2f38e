// Training mode inside branches and loops: SetTrainingInBodies, of modes.h.
#include <algorithm>
#include <map>

#include "base/random.h"
#include "runtime/transform/modes/modes.h"
#include "runtime/transform/modes/random_key.h"
#include "runtime/transform/values/callees.h"
#include "runtime/transform/values/variables.h"

namespace flatgrad::runtime {
namespace {

// Whether a function is a loop's, and so takes the iteration's number first.
enum class Counter : uint8_t { kNone, kPresent, kToAdd };

class BodyModes {
 public:
  BodyModes(Graph& graph, std::optional<bool> asked, Warnings* warnings)
      : graph_(graph), modal_(ModalFunctions(graph)), asked_(asked), warnings_(warnings) {}

  void Run(const std::vector<bool>& needed, ValueId key) {
    for (Node& node : std::exchange(graph_.nodes, {})) {
      if (ProducesAny(node, needed)) PassKey(graph_, node, key);
      graph_.nodes.push_back(std::move(node));
    }
    while (!waiting_.empty()) {
      auto [function, counter] = std::move(waiting_.back());
      waiting_.pop_back();
      Rewrite(function, counter);
      graph_.functions.push_back(std::move(function));
    }
  }

 private:
  ValueId Scatter(Graph& scope, const char* op, ValueId key) {
    const auto odd = static_cast<int64_t>(RandomBits(0, sites_++) | 1);
    const ValueId number =
        scope.AppendLeaf(LeafKind::kConstant, "random/site", Tensor::FromInts({kInt64, {}}, {odd}));
    return scope.Append(op, {key, number}, "random/key");
  }

  std::string CopyOf(const std::string& name, Counter counter) {
    std::string& copy = copies_[{name, counter}];
    if (!copy.empty()) return copy;
    copy = absl::StrCat(name, "/training", copies_.size());
    while (graph_.FindFunction(copy) != nullptr) copy += '_';
    waiting_.emplace_back(*graph_.FindFunction(name), counter).first.name = copy;
    return copy;
  }

  // Makes a call, branch or loop of modal functions use their copies. The key is the last operand.
  void PassKey(Graph& scope, Node& node, ValueId key) {
    const Callees callees = Callees::Of(graph_, node);
    const auto is_modal = [&](const Callees::Each& each) { return modal_.contains(each.name); };
    if (std::ranges::none_of(callees.functions, is_modal)) return;
    if (callees.has_partner) {
      if (!Trains(graph_, Node(), asked_)) return;
      return warnings_->push_back(
          Describe(node) +
          " has a partner of its own, so the nodes inside it keep their modes and keys.");
    }
    Counter counter = Counter::kNone;
    if (callees.is_loop) {
      counter = callees.has_counter ? Counter::kPresent : Counter::kToAdd;
      node.attrs.Set("counter", true);
      node.attrs.Set("captured", AttrOr(node, "captured", 0).AsInt() + 1);
    }
    for (const Callees::Each& each : callees.functions)
      each.Replace(node, CopyOf(each.name, counter));
    node.inputs.push_back(Scatter(scope, "multiply", key));
  }

  void Rewrite(Graph& function, Counter counter) {
    std::vector<Node> nodes = std::exchange(function.nodes, {});
    if (counter == Counter::kToAdd) {
      function.leaves.insert(function.leaves.begin(),
                             {.value = function.AddUnique("random/iteration")});
    }
    ValueId key = AppendInput(function, "random/key");
    if (counter != Counter::kNone) {
      const ValueId iteration = function.LeavesOf(LeafKind::kInput).front();
      key = function.Append("add", {key, Scatter(function, "multiply", iteration)}, "random/key");
    }
    for (Node& node : nodes) {
      if (ModalOp(graph_, node) == nullptr) {
        PassKey(function, node, key);
      } else {
        SetTrainingMode(graph_, node, asked_);
        if (TakesKey(graph_, node) && KeyOf(node) == kNoValue) {
          SetKey(node, Scatter(function, "add", key));
        }
      }
      function.nodes.push_back(std::move(node));
    }
  }

  Graph& graph_;
  const std::set<std::string> modal_;
  const std::optional<bool> asked_;
  Warnings* warnings_;
  std::map<std::pair<std::string, Counter>, std::string> copies_;
  std::vector<std::pair<Graph, Counter>> waiting_;
  uint64_t sites_ = 0;
};

}  // namespace

void SetTrainingInBodies(Graph& graph, absl::Span<const ValueId> losses, ValueId key,
                         std::optional<bool> asked, Warnings* warnings) {
  BodyModes(graph, asked, warnings).Run(graph.Ancestors(losses), key);
}

}  // namespace flatgrad::runtime
