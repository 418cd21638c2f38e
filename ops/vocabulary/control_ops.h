// The ops `if`, `while` and `scan`. They run the functions of one graph, so each vocabulary holds
// records of its own. Internal.
//
// Their definitions read the conditions and write the bodies out, which is differentiated like any
// other expansion. That is the oracle for the kernels that a session hands in, as a ControlFlow.
#pragma once

#include <string>
#include <vector>

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

// Their records, which have no expansions until a vocabulary copies them. Its parent is
// BuiltinOps().
const ops::OpRegistry& ControlOps();

// The expansion of each, by `flow` or, with null, by its definition.
ops::Exprs ExpandControl(const Vocabulary& vocabulary, ControlFlow* flow, const ops::Call& call);

// The names of the functions that a node runs, if `op` is one of these.
std::vector<std::string> BodiesOf(absl::string_view op, const Attrs& attrs);

// Refuses a name that is no function's.
const Graph& BodyNamed(const Vocabulary& vocabulary, const std::string& name);
// The function that attribute `name` names. Refuses it unless it has `input_count` inputs.
Callee BodyOf(const Vocabulary& vocabulary, const Attrs& attrs, absl::string_view name,
              size_t input_count);

// The inputs from `first` on, none of which may be left out.
ops::Exprs OperandsFrom(const ops::Call& call, size_t first);

// An `if` as it expands.
struct BranchCall {
  ops::Expr condition;
  ops::Exprs operands;
  Callee otherwise;
  Callee then;
};

}  // namespace flatgrad::runtime
