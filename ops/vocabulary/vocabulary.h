// What the op names of one graph mean: its own functions first, then its custom ops, then the
// built-in ones. Internal.
#pragma once

#include <memory>
#include <vector>

#include "graph/graph.h"
#include "ops/language/registry.h"

namespace flatgrad::runtime {

class Procedures;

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

class Vocabulary {
 public:
  // `graph` must outlive this. Refuses what CheckCalls (call_limits.h) does.
  explicit Vocabulary(const Graph& graph);
  ~Vocabulary();

  std::optional<ops::OpUse> Resolve(absl::string_view op) const { return registry_.Resolve(op); }

  // Every op name that means nothing, once and sorted, among the nodes that produce a marked value
  // (Graph::Ancestors) and in the functions that they call.
  std::vector<std::string> UnknownOps(const std::vector<bool>& needed) const;
  // Refuses unknown ops, naming all at once, then wrong attributes or counts of inputs.
  void Check(const std::vector<bool>& needed) const;

  // Applies the node to its operands in `values`, and stores its results there. A refusal names it.
  void Expand(const Node& node, ops::Tracer& tracer, std::vector<ops::Expr>& values) const;

  // For branches and loops.
  const Graph* FindFunction(absl::string_view name) const;  // Null if there is none.
  bool HasOwnPartner(const Graph& function) const;
  // Tells `before` the index of each node as it comes to it. A partner of its own plays no part.
  ops::Exprs Inline(const Callee& callee, ops::Tracer& tracer, ops::ExprSpan operands,
                    absl::FunctionRef<void(int node)> before) const;
  Procedures& procedures() const { return *procedures_; }

 private:
  ops::Op RecordOf(const Graph& function) const;
  void ForEachNode(const std::vector<bool>& needed,
                   absl::FunctionRef<void(const Node&)> visit) const;
  std::vector<const Graph*> Callees(const Node& node) const;

  const Graph& graph_;
  absl::flat_hash_map<absl::string_view, const Graph*> functions_;
  ops::OpRegistry registry_;
  std::unique_ptr<Procedures> procedures_;
};

}  // namespace flatgrad::runtime
