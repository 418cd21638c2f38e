// From a graph and what is fed to it, to a plan: expand and simplify, fold constants, fuse,
// schedule, place and verify. Internal.
#pragma once

#include <memory>

#include "flatgrad/runtime/compile/fold_constants.h"
#include "flatgrad/runtime/compile/plan.h"
#include "flatgrad/runtime/vocabulary.h"

namespace flatgrad::runtime {

// What stays the same for all plans of a session.
struct Source {
  std::shared_ptr<const Graph> graph;
  std::unique_ptr<const Vocabulary> vocabulary;
  std::vector<ValueId> outputs;
  std::vector<bool> needed;      // Graph::Ancestors of the outputs.
  std::vector<const Leaf*> fed;  // All other needed leaves are constants.
  int64_t memory_limit = 0;      // See Session::Create.
};

// `inputs` go with `source.fed`. Their types shape the plan, and so do their values where an op
// reads them. It may refuse.
Plan Compile(const Source& source, absl::Span<const Tensor> inputs, ConstantCache& cache);

}  // namespace flatgrad::runtime
