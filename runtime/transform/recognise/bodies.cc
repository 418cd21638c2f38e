#include "runtime/transform/recognise/bodies.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "base/one_of.h"
#include "ops/vocabulary/vocabulary.h"
#include "runtime/transform/values/callees.h"

namespace flatgrad::runtime {
namespace {

class Calls {
 public:
  explicit Calls(Graph& model) : model_(model) {
    for (Graph& function : model.functions) {
      functions_[function.name] = {&function,
                                   std::vector<Passed>(function.LeavesOf(LeafKind::kInput).size())};
    }
    Count(model);
    for (const Graph& function : model.functions) Count(function);
  }

  // Notes what the graph passes to its functions, and readies those that have no other caller left.
  void Leave(const Graph& graph, const Facts& facts) {
    ForEachCall(graph, [&](const Node& node, size_t passed_on, Function& callee) {
      const size_t count = callee.passed.size();
      for (size_t back = 1; back <= count; ++back) {
        const ValueId operand =
            back <= passed_on && !has_partners_ ? node.inputs[node.inputs.size() - back] : kNoValue;
        const Passed here =
            operand == kNoValue ? Passed() : Passed{facts.varies[operand], facts.numbers[operand]};
        Passed& all = callee.passed[count - back];
        all = {here.varies || (callee.called && all.varies),
               !callee.called || all.number == here.number ? here.number : std::nullopt};
      }
      callee.called = true;
      if (--callee.calls_left == 0) ready_.push_back(&callee);
    });
  }

  void VisitFunctions(absl::FunctionRef<void(Graph&, const Facts&)> visit) {
    for (auto& [name, function] : functions_) {
      if (function.calls_left == 0 && !function.called) ready_.push_back(&function);
    }
    while (!ready_.empty()) {
      const Function& function = *ready_.back();
      ready_.pop_back();
      const Facts facts = FactsOf(*function.graph, {}, {}, function.passed);
      Leave(*function.graph, facts);
      visit(*function.graph, facts);
    }
  }

 private:
  struct Function {
    Graph* graph;
    std::vector<Passed> passed;
    int calls_left = 0;
    bool called = false;
  };

  // `passed_on` of the node's last operands are the callee's last inputs.
  void ForEachCall(const Graph& graph,
                   absl::FunctionRef<void(const Node&, size_t passed_on, Function&)> visit) {
    if (functions_.empty()) return;
    for (const Node& node : graph.nodes) {
      // Callees looks a name up in a list, which for every node would take quadratic time.
      if (const auto called = functions_.find(node.op); called != functions_.end()) {
        visit(node, node.inputs.size(), called->second);
        continue;
      }
      if (!IsOneOf(node.op, {"if", "while", "scan"})) continue;
      Callees callees;
      InNode(node, [&] { callees = Callees::Of(model_, node); });
      for (const Callees::Each& each : callees.functions) {
        visit(node, callees.passed_on, functions_.at(each.name));
      }
    }
  }

  void Count(const Graph& graph) {
    ForEachCall(graph, [](const Node&, size_t, Function& callee) { ++callee.calls_left; });
    has_partners_ |= std::ranges::any_of(
        graph.nodes, [](const Node& node) { return absl::EndsWith(node.op, ops::kPartnerSuffix); });
  }

  const Graph& model_;
  std::map<std::string, Function> functions_;
  std::vector<Function*> ready_;
  // A partner may run a function on any operands, and wants the gradients of them all.
  bool has_partners_ = false;
};

}  // namespace

void ForEachBody(Graph& model, absl::Span<const ValueId> results, absl::Span<const ValueId> wrt,
                 absl::FunctionRef<void(Graph&, const Facts&)> visit) {
  Calls calls(model);
  const Facts facts = FactsOf(model, results, wrt);
  calls.Leave(model, facts);
  visit(model, facts);
  calls.VisitFunctions(visit);
}

}  // namespace flatgrad::runtime
