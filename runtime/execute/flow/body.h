// What the expansions of branches and loops share. Internal.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/execute/flow/routine.h"

namespace flatgrad::runtime {

// The function that attribute `name` names. Refuses it unless it has `input_count` inputs.
Callee BodyOf(const Vocabulary& vocabulary, const ops::Call& call, absl::string_view name,
              size_t input_count);

// The inputs from `first` on, none of which may be left out.
ops::ExprSpan OperandsFrom(const ops::Call& call, size_t first);

// Expands a body in place. With a `builder`, its nodes become the origins from `first_origin` on.
ops::Exprs ExpandBody(const Vocabulary& vocabulary, const Callee& body, ops::Tracer& tracer,
                      ops::ExprSpan operands, ProgramBuilder* builder = nullptr,
                      int first_origin = 0);

// A graph that only names the nodes of some functions, one after the other. A null one has none.
std::shared_ptr<const Graph> NodesOf(std::initializer_list<const Graph*> functions);

// Null unless a plan is being made.
ProgramBuilder* BuilderOf(const ops::Call& call);

Types TypesOf(ops::ExprSpan values);

// The tensor of each constant operand. A body is compiled with those inside it, so that its weights
// are packed once and its arithmetic on shapes folds away.
std::vector<Tensor> ConstantsAmong(ops::ExprSpan operands);

}  // namespace flatgrad::runtime
