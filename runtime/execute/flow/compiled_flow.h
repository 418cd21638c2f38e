// Makes each branch or loop one kernel of the plan around it (procedure.h). Internal.
#pragma once

#include <memory>
#include <vector>

#include "graph/trimming.h"
#include "ops/vocabulary/control_ops.h"
#include "runtime/execute/flow/procedure.h"

namespace flatgrad::runtime {

// For one vocabulary, whose expansions go into a ProgramBuilder. Any number of threads may use it.
class CompiledFlow final : public ControlFlow {
 public:
  ops::Exprs ExpandBranch(const Vocabulary& vocabulary, const ops::Call& call,
                          const BranchCall& branch) override;
  ops::Exprs ExpandLoop(const ops::Call& call, const LoopCall& loop) override;

 private:
  Procedures procedures_;
};

// Refuses the op in a trimmed library that keeps none of the three, and so lacks their kernels.
[[gnu::always_inline]] static inline void RequireControlFlow(const ops::Op& op) {
  if constexpr (!Keeps("if") && !Keeps("while") && !Keeps("scan")) {
    RefuseLeftOut("op " + Quoted(op.name), op.name);
  }
}

// Expands a body, whose nodes become the origins from `first_origin` on.
Routine::Trace TraceOf(const Vocabulary& vocabulary, const Callee& body, int first_origin = 0);

// A graph that only names the nodes of some functions, one after the other. A null one has none.
std::shared_ptr<const Graph> NodesOf(std::initializer_list<const Graph*> functions);

ProgramBuilder& BuilderOf(const ops::Call& call);
Types TypesOf(ops::ExprSpan values);

// The tensor of each constant operand. A body is compiled with those inside it, so that its weights
// are packed once and its arithmetic on shapes folds away.
std::vector<Tensor> ConstantsAmong(ops::ExprSpan operands);

}  // namespace flatgrad::runtime
