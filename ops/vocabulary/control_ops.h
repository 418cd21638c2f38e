// The ops `if`, `while` and `scan`. They run the functions of one graph, so each vocabulary holds
// records of its own. Internal.
//
// In a plan each is one kernel (procedure.h). The reference evaluator reads the conditions and
// writes the bodies out, and differentiates that like any other expansion, so it is their oracle.
#pragma once

#include <string>
#include <vector>

#include "ops/vocabulary/vocabulary.h"

namespace flatgrad::runtime {

// Their records, which have no expansions until a vocabulary copies them. Its parent is
// BuiltinOps().
const ops::OpRegistry& ControlOps();

// The names of the functions that a node runs, if `op` is one of these.
std::vector<std::string> BodiesOf(absl::string_view op, const Attrs& attrs);

// Refuses a name that is no function's.
const Graph& BodyNamed(const Vocabulary& vocabulary, const std::string& name);

}  // namespace flatgrad::runtime
