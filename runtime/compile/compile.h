// From a graph and what is fed to it, to a plan: expand and simplify, fold constants, and hand the
// program to a back end. Internal.
#pragma once

#include <functional>
#include <memory>

#include "ops/vocabulary/vocabulary.h"
#include "runtime/compile/plan.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::runtime {

// What stays the same for all plans of a session.
struct GraphPart {
  std::shared_ptr<const Graph> graph;
  std::unique_ptr<const Vocabulary> vocabulary;
  std::vector<ValueId> outputs;
  std::vector<bool> needed;      // Graph::Ancestors of the outputs.
  std::vector<const Leaf*> fed;  // All other needed leaves are constants.
};

// Adds the source's graph to a program, for inputs that go with `source.fed`, and returns its
// outputs.
std::vector<Id> Expand(const GraphPart& source, ProgramBuilder& builder, ops::Tracer& tracer,
                       absl::Span<const TensorType> inputs);

// What is compiled: a graph, or the body of a branch or a loop.
struct Recipe {
  std::shared_ptr<const Graph> graph;  // Names the origins.
  std::function<std::vector<Id>(ProgramBuilder&, ops::Tracer&, absl::Span<const TensorType> inputs)>
      expand;
  const Backend* backend;
  int64_t memory_limit = 0;  // See Session::Create.
  // The backward pass computes again what is cheap, and does not keep it. A limit overrides this.
  bool spares_memory = false;
  // So many of the first outputs come from a stage of their own, which is the last but one. Only
  // the others may read inputs beyond those that Compile is given.
  size_t early_outputs = 0;
};

// The inputs' types shape the plan, and so do their values where an op reads them. It runs the
// plan's early stages in `memory`, but for those that are `done` there already, with the guards
// that they gave. It may refuse.
Plan Compile(const Recipe& recipe, absl::Span<const Tensor> inputs, RunMemory& memory,
             absl::Span<const Plan::EarlyStage> done, const ops::RunControl& control);

// The program that Compile starts from, before constants are folded, as text.
std::string ListProgram(const Recipe& recipe, absl::Span<const Tensor> inputs);

// The outputs' types. Only what decides a shape is run, and `values` is asked for the inputs only
// if that needs them. It may refuse.
std::vector<TensorType> InferTypes(const Recipe& recipe, absl::Span<const TensorType> inputs,
                                   absl::FunctionRef<absl::Span<const Tensor>()> values,
                                   const ops::RunControl& control);

}  // namespace flatgrad::runtime
