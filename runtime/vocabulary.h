// What the op names of one graph mean: its own functions first, then its custom ops, then the
// built-in ones. Internal.
#pragma once

#include <vector>

#include "flatgrad/graph/graph.h"
#include "flatgrad/ops/registry.h"

namespace flatgrad::runtime {

inline constexpr int kMaxCallDepth = 64;
inline constexpr int64_t kMaxInlinedNodes = 10'000'000;  // That calls may add to a graph.

class Vocabulary {
 public:
  // `graph` must outlive this. Refuses functions that recurse or pass the limits above.
  explicit Vocabulary(const Graph& graph);

  std::optional<ops::OpUse> Resolve(absl::string_view op) const { return registry_.Resolve(op); }

  // Every op name that means nothing, once and sorted, among the nodes that produce a marked value
  // (Graph::Ancestors) and in the functions that they call.
  std::vector<std::string> UnknownOps(const std::vector<bool>& needed) const;
  // Refuses unknown ops, naming all at once, then wrong attributes or counts of inputs.
  void Check(const std::vector<bool>& needed) const;

  // Applies the node to its operands in `values`, and stores its results there. A refusal names it.
  void Expand(const Node& node, ops::Tracer& tracer, std::vector<ops::Expr>& values) const;

 private:
  ops::Op RecordOf(const Graph& function) const;
  ops::Exprs Inline(const Graph& function, const ops::Call& call) const;
  void ForEachNode(const std::vector<bool>& needed,
                   absl::FunctionRef<void(const Node&)> visit) const;
  std::vector<const Graph*> Callees(absl::string_view op) const;
  void CheckCalls() const;

  const Graph& graph_;
  absl::flat_hash_map<absl::string_view, const Graph*> functions_;
  ops::OpRegistry registry_;
};

}  // namespace flatgrad::runtime
