#include "ops/vocabulary/vocabulary.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/spelling.h"
#include "ops/language/signature.h"
#include "ops/language/tracer.h"
#include "ops/vocabulary/call_limits.h"
#include "ops/vocabulary/control_ops.h"
#include "ops/vocabulary/declined.h"
#include "ops/vocabulary/node_walk.h"

namespace flatgrad::runtime {
namespace {

using ops::Expr;
using ops::Exprs;

// A hand-written partner gets no help with broadcasts: a wrong shape is a fault in it.
Exprs CallPartner(const ops::Op& partner, size_t output_count, const ops::Backward& backward) {
  Exprs operands(backward.inputs().begin(), backward.inputs().end());
  const int input_count = static_cast<int>(operands.size());
  for (size_t index = 0; index < output_count; ++index)
    operands.push_back(backward.upstream(index));
  Require(partner.inputs.size() == operands.size() && std::ssize(partner.outputs) == input_count,
          "function ", Quoted(partner.name), " has ", partner.inputs.size(), " inputs and ",
          partner.outputs.size(), " outputs. As a partner it must take ", input_count,
          " inputs and then ", output_count, " upstream gradients, and give ", input_count,
          " gradients.");
  Exprs gradients = backward.tracer().Apply({&partner}, operands, {}, input_count);
  for (int index = 0; index < input_count; ++index) {
    if (!IsFloat(operands[index].dtype()) || gradients[index].shape() == operands[index].shape()) {
      continue;
    }
    Refuse("function ", Quoted(partner.name), " gives ", ToString(gradients[index]),
           " as the gradient of input ", index, ", which is ", ToString(operands[index]),
           ". If that input is broadcast, sum its gradient back with sum_like.");
  }
  return gradients;
}

const ops::OpRegistry* OpsOf(const Graph& graph) {
  return graph.custom_ops ? graph.custom_ops.get() : &ops::BuiltinOps();
}

}  // namespace

void InNode(const Node& node, absl::FunctionRef<void()> work) {
  const absl::Status status = GuardedStatus(work);
  if (!status.ok()) OrRefuse(Within(Describe(node), status));
}

ops::OpRegistry& ExtendCustomOps(Graph& graph) {
  auto* registry = new ops::OpRegistry(OpsOf(graph));
  graph.custom_ops.reset(registry, [parent = graph.custom_ops](auto* own) { delete own; });
  return *registry;
}

Callee::Callee(const Graph& whole)
    : function(&whole), inputs(whole.LeavesOf(LeafKind::kInput)), outputs(whole.outputs) {}

std::vector<bool> Callee::Needed() const {
  std::vector<bool> given(function->value_count());
  std::vector<bool> needed(function->value_count());
  for (const ValueId input : inputs) given[input] = true;
  for (const ValueId output : outputs) needed[output] = true;
  const auto is_computed = [&](ValueId value) {
    return value != kNoValue && needed[value] && !given[value];
  };
  for (auto node = function->nodes.rbegin(); node != function->nodes.rend(); ++node) {
    if (std::ranges::any_of(node->outputs, is_computed)) MarkOperands(*node, needed);
  }
  return needed;
}

Vocabulary::Vocabulary(const Graph& graph, std::unique_ptr<ControlFlow> flow)
    : graph_(graph), registry_(OpsOf(graph)), flow_(std::move(flow)) {
  for (const Graph& function : graph.functions) functions_[function.name] = &function;
  CheckCalls(graph);
  for (const Graph& function : graph.functions) registry_.Add(RecordOf(function));
  for (ops::Op op : ControlOps().ops()) {
    op.expand = ops::Expansion(std::function(
        [this](const ops::Call& call) { return ExpandControl(*this, flow_.get(), call); }));
    if (registry_.Find(op.name) == nullptr) registry_.Add(std::move(op));
  }
}

ops::Op Vocabulary::RecordOf(const Graph& function) const {
  ops::Op op{.name = function.name, .outputs = {}, .dtypes = ops::kAllTypes};
  for (const ValueId input : function.LeavesOf(LeafKind::kInput)) {
    op.inputs.push_back(ops::Untyped(function.NameOf(input).c_str()));
  }
  for (const ValueId output : function.outputs)
    op.outputs.emplace_back(function.NameOf(output).c_str());
  op.expand = ops::Expansion(std::function<Exprs(const ops::Call&)>(
      [this, callee = Callee(function)](const ops::Call& call) {
        return Inline(callee, call.tracer(), call.inputs(), [](int) {});
      }));
  if (HasOwnPartner(function)) {
    op.bp = [this, &function](const ops::Backward& backward) {
      const std::string partner = absl::StrCat(function.name, ops::kPartnerSuffix);
      return CallPartner(*registry_.Find(partner), function.outputs.size(), backward);
    };
  }
  return op;
}

const Graph* Vocabulary::FindFunction(absl::string_view name) const {
  const auto found = functions_.find(name);
  return found == functions_.end() ? nullptr : found->second;
}

bool Vocabulary::HasOwnPartner(const Graph& function) const {
  return functions_.contains(absl::StrCat(function.name, ops::kPartnerSuffix));
}

Exprs Vocabulary::ExpandBody(const Callee& body, ops::Tracer& tracer, ops::ExprSpan operands,
                             absl::FunctionRef<void(int)> before) const {
  if (!HasOwnPartner(*body.function)) return Inline(body, tracer, operands, before);
  return tracer.Apply(Resolve(body.function->name).value(), operands, {},
                      static_cast<int>(body.outputs.size()));
}

Exprs Vocabulary::Inline(const Callee& callee, ops::Tracer& tracer, ops::ExprSpan operands,
                         absl::FunctionRef<void(int)> before) const {
  const Graph& function = *callee.function;
  std::vector<Expr> values(function.value_count());
  std::vector<bool> needed = callee.Needed();
  for (size_t index = 0; index < operands.size(); ++index) {
    values[callee.inputs[index]] = operands[index];
    needed[callee.inputs[index]] = false;
  }
  for (const Leaf& leaf : function.leaves) {
    if (needed[leaf.value]) values[leaf.value] = tracer.Constant(leaf.data);
  }
  return ExpandNodes(*this, function, needed, callee.outputs, tracer, std::move(values), before);
}

void Vocabulary::Expand(const Node& node, ops::Tracer& tracer, std::vector<Expr>& values) const {
  InNode(node, [&] {
    const std::optional<ops::OpUse> use = Resolve(node.op);
    Require(use.has_value(), "unknown op");
    Exprs operands;
    for (const ValueId input : node.inputs) {
      operands.push_back(input == kNoValue ? Expr() : values[input]);
    }
    const Exprs results =
        tracer.Apply(*use, operands, node.attrs, static_cast<int>(node.outputs.size()));
    for (size_t index = 0; index < node.outputs.size(); ++index) {
      if (node.outputs[index] == kNoValue) continue;
      if (index >= results.size() || !results[index]) {
        Refuse("the node lists ", node.outputs.size(), " outputs, but the op has no output ",
               index);
      }
      values[node.outputs[index]] = results[index];
    }
  });
}

std::vector<const Graph*> Vocabulary::Callees(const Node& node) const {
  std::vector<const Graph*> callees;
  if (functions_.empty()) return callees;
  const auto add = [&](absl::string_view name) {
    if (const Graph* function = FindFunction(name)) callees.push_back(function);
  };
  absl::string_view op = node.op;
  for (int order = 0; order <= ops::OpRegistry::kMaxOrder; ++order) {
    add(op);
    if (!absl::ConsumeSuffix(&op, ops::kPartnerSuffix)) break;
  }
  if (!callees.empty()) return callees;
  for (const std::string& body : BodiesOf(op, node.attrs)) {
    add(body);
    if (op != node.op) add(absl::StrCat(body, ops::kPartnerSuffix));
  }
  return callees;
}

void Vocabulary::ForEachNode(const std::vector<bool>& needed,
                             absl::FunctionRef<void(const Node&)> visit) const {
  absl::flat_hash_set<const Graph*> seen;
  std::vector<const Graph*> waiting;
  const auto visit_all = [&](const Graph& graph, const std::vector<bool>& marked) {
    for (const Node& node : graph.nodes) {
      if (!ProducesAny(node, marked)) continue;
      visit(node);
      for (const Graph* callee : Callees(node)) {
        if (seen.insert(callee).second) waiting.push_back(callee);
      }
    }
  };
  visit_all(graph_, needed);
  while (!waiting.empty()) {
    const Graph& function = *waiting.back();
    waiting.pop_back();
    visit_all(function, function.Ancestors(function.outputs));
  }
}

std::vector<std::string> Vocabulary::UnknownOps(const std::vector<bool>& needed) const {
  std::set<std::string> unknown;
  ForEachNode(needed, [&](const Node& node) {
    if (!Resolve(node.op)) unknown.insert(node.op);
  });
  return {unknown.begin(), unknown.end()};
}

void Vocabulary::Check(const std::vector<bool>& needed) const {
  ForEachNode(needed, [&](const Node& node) {
    InNode(node, [&] {
      const std::optional<ops::OpUse> use = Resolve(node.op);
      if (!use) {
        ops::RefuseIfLeftOut(node.op);
        if (const absl::string_view reason = WhyDeclined(node.op); !reason.empty()) {
          RefuseWith(absl::StatusCode::kUnimplemented,
                     absl::StrCat("unsupported op ", Quoted(node.op), ": ", reason, "."));
        }
        std::vector<std::string> others = UnknownOps(needed);
        std::erase(others, node.op);
        for (std::string& other : others) other = Quoted(other);
        RefuseWith(
            absl::StatusCode::kUnimplemented,
            absl::StrCat("unsupported op ", Quoted(node.op), ".",
                         DidYouMean(node.op, registry_.PublicNames()),
                         others.empty() ? "" : " Also unsupported: ", absl::StrJoin(others, ", "),
                         others.empty() ? "" : ".", " `flatgrad ops` lists the ops."));
      }
      ops::CheckAttrs(*use->op, node.attrs);
      if (use->order == 0) ops::CheckOperandCount(*use->op, node.inputs.size());
      for (const std::string& body : BodiesOf(use->op->name, node.attrs)) BodyNamed(*this, body);
    });
  });
}

}  // namespace flatgrad::runtime
