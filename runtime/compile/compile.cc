#include "runtime/compile/compile.h"

#include "ops/language/tracer.h"
#include "ops/vocabulary/node_walk.h"
#include "runtime/compile/stager.h"
#include "runtime/compile/wanted_rows.h"

namespace flatgrad::runtime {
namespace {

std::vector<Id> ExpandUnlessCancelled(const Recipe& recipe, ProgramBuilder& builder,
                                      absl::Span<const TensorType> inputs) {
  ops::Tracer tracer(builder);
  builder.stager().Watch(tracer);
  std::vector<Id> outputs = recipe.expand(builder, tracer, inputs);
  // An op that tries a shortcut may have taken the cancellation for the shortcut's failure.
  builder.control()->RefuseIfCancelled();
  return KeepWantedRows(builder, std::move(outputs));
}

}  // namespace

std::vector<Id> Expand(const GraphPart& source, ProgramBuilder& builder, ops::Tracer& tracer,
                       absl::Span<const TensorType> inputs) {
  const Graph& graph = *source.graph;
  std::vector<ops::Expr> values(graph.value_count());
  for (size_t index = 0; index < inputs.size(); ++index) {
    values[source.fed[index]->value] =
        tracer.Wrap(builder.Input(static_cast<int>(index), inputs[index]));
  }
  for (const Leaf& leaf : graph.leaves) {
    if (!source.needed[leaf.value] || values[leaf.value]) continue;
    if (!leaf.data) Refuse("parameter ", Quoted(graph.NameOf(leaf.value)), " has no values yet");
    values[leaf.value] = tracer.Constant(leaf.data);
  }
  const ops::Exprs results =
      ExpandNodes(*source.vocabulary, graph, source.needed, source.outputs, tracer,
                  std::move(values), [&](int node) { builder.SetOrigin(node); });
  builder.SetOrigin(-1);
  std::vector<Id> outputs;
  outputs.reserve(results.size());
  for (const ops::Expr result : results) outputs.push_back(result.value());
  return outputs;
}

Plan Compile(const Recipe& recipe, absl::Span<const Tensor> inputs, RunMemory& memory,
             absl::Span<const Plan::EarlyStage> done, const ops::RunControl& control) {
  try {
    const auto values = [&] { return inputs; };
    Stager stager(recipe, values, memory, done, control);
    ProgramBuilder builder(*recipe.backend, stager, control);
    ops::Types input_types = ops::TypesOf(inputs);
    const std::vector<Id> outputs =
        builder.Outputs(ExpandUnlessCancelled(recipe, builder, input_types));
    const absl::Span<const Id> late = absl::MakeSpan(outputs).subspan(recipe.early_outputs);
    if (recipe.early_outputs > 0) {
      stager.Pause(builder.program(), absl::MakeSpan(outputs).first(recipe.early_outputs), late);
    }
    Plan plan = std::move(stager).Finish(builder.program(), late);
    plan.input_types = std::move(input_types);
    return plan;
  } catch (const Stager::Diverged&) {
    return Compile(recipe, inputs, memory, {}, control);
  }
}

std::string ListProgram(const Recipe& recipe, absl::Span<const Tensor> inputs) {
  RunMemory memory;
  const auto values = [&] { return inputs; };
  Stager stager(recipe, values, memory, {}, {});
  ProgramBuilder builder(*recipe.backend, stager);
  const std::vector<Id> outputs = ExpandUnlessCancelled(recipe, builder, ops::TypesOf(inputs));
  return ToString(builder.program(), FindLive(builder.program(), outputs, {}).lines, outputs);
}

std::vector<TensorType> InferTypes(const Recipe& recipe, absl::Span<const TensorType> inputs,
                                   absl::FunctionRef<absl::Span<const Tensor>()> values,
                                   const ops::RunControl& control) {
  RunMemory memory;
  Stager stager(recipe, values, memory, {}, control);
  ProgramBuilder builder(*recipe.backend, stager, control);
  return builder.program().TypesOf(ExpandUnlessCancelled(recipe, builder, inputs));
}

}  // namespace flatgrad::runtime
