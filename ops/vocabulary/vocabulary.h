// What the op names of one graph mean: its own functions first, then its custom ops, then the
// built-in ones. Internal.
#pragma once

#include <memory>
#include <vector>

#include "graph/graph.h"
#include "ops/language/registry.h"

namespace flatgrad::runtime {

class Vocabulary;
struct BranchCall;  // control_ops.h
struct LoopCall;    // loop.h

// Puts the node before the message of `work`'s refusal, or of its failure to allocate.
void InNode(const Node& node, absl::FunctionRef<void()> work);

// Gives the graph a new registry of custom ops, to add to. It keeps the earlier one as its parent.
ops::OpRegistry& ExtendCustomOps(Graph& graph);

// A function, or the part of one that lies between some of its values.
struct Callee {
  Callee() = default;
  explicit Callee(const Graph& whole);

  // The values that the outputs need, back to the inputs.
  std::vector<bool> Needed() const;

  const Graph* function = nullptr;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
};

// A faster way to run branches and loops than their definitions, which a session hands in.
class ControlFlow {
 public:
  virtual ~ControlFlow() = default;
  virtual ops::Exprs ExpandBranch(const Vocabulary& vocabulary, const ops::Call& call,
                                  const BranchCall& branch) = 0;
  virtual ops::Exprs ExpandLoop(const ops::Call& call, const LoopCall& loop) = 0;
};

class Vocabulary {
 public:
  // `graph` must outlive this. Refuses what CheckCalls (call_limits.h) does.
  explicit Vocabulary(const Graph& graph, std::unique_ptr<ControlFlow> flow = nullptr);

  std::optional<ops::OpUse> Resolve(absl::string_view op) const { return registry_.Resolve(op); }

  // Every op name that means nothing, once and sorted, among the nodes that produce a marked value
  // (Graph::Ancestors) and in the functions that they call.
  std::vector<std::string> UnknownOps(const std::vector<bool>& needed) const;
  // Refuses unknown ops, naming all at once, then wrong attributes or counts of inputs.
  void Check(const std::vector<bool>& needed) const;

  // Applies the node to its operands in `values`, and stores its results there. A refusal names it.
  void Expand(const Node& node, ops::Tracer& tracer, std::vector<ops::Expr>& values) const;

  // The functions that a node itself may run: the one that it names, those that it is a partner
  // of, and the bodies of a branch or a loop, with their partners if it is one.
  std::vector<const Graph*> Callees(const Node& node) const;

  // For branches and loops.
  const Graph* FindFunction(absl::string_view name) const;  // Null if there is none.
  bool HasOwnPartner(const Graph& function) const;
  // Expands a body in place, and tells `before` the index of each node as it comes to it. One that
  // has a partner of its own is a single call.
  ops::Exprs ExpandBody(
      const Callee& body, ops::Tracer& tracer, ops::ExprSpan operands,
      absl::FunctionRef<void(int node)> before = [](int) {}) const;

 private:
  ops::Op RecordOf(const Graph& function) const;
  void ForEachNode(const std::vector<bool>& needed,
                   absl::FunctionRef<void(const Node&)> visit) const;
  ops::Exprs Inline(const Callee& callee, ops::Tracer& tracer, ops::ExprSpan operands,
                    absl::FunctionRef<void(int node)> before) const;

  const Graph& graph_;
  absl::flat_hash_map<absl::string_view, const Graph*> functions_;
  ops::OpRegistry registry_;
  std::unique_ptr<ControlFlow> flow_;
};

}  // namespace flatgrad::runtime
