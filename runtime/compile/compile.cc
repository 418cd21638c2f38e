#include "runtime/compile/compile.h"

#include "ops/language/tracer.h"
#include "runtime/compile/memory_limit.h"

namespace flatgrad::runtime {
namespace {

Plan BuildPlan(const Recipe& recipe, const Program& program, absl::Span<const Id> outputs,
               const KnownValues& known, int64_t memory_limit = 0) {
  return {.graph = recipe.graph,
          .backend = recipe.backend,
          .executable = memory_limit > 0
                            ? CompileWithin(memory_limit, *recipe.backend, *recipe.graph, program,
                                            outputs, known)
                            : recipe.backend->Compile(program, outputs, known, Aim::kLeastTime),
          .output_types = program.TypesOf(outputs)};
}

// Runs the part of a program that some computed values need.
std::vector<Tensor> Evaluate(const Recipe& recipe, const Program& program,
                             absl::Span<const Id> values, absl::Span<const Tensor> inputs,
                             const ops::RunControl& control) {
  const Plan plan = BuildPlan(recipe, program, values, {});
  std::vector<Tensor> results;
  PlanRun(plan).Run(inputs, results, control);
  return results;
}

std::vector<Id> ExpandUnlessCancelled(const Recipe& recipe, ProgramBuilder& builder,
                                      absl::Span<const TensorType> inputs) {
  std::vector<Id> outputs = recipe.expand(builder, inputs);
  // An op that tries a shortcut may have taken the cancellation for the shortcut's failure.
  builder.control()->RefuseIfCancelled();
  return outputs;
}

// The index of the fed tensor that a dense value is, or -1.
int InputIndex(const Program& program, Id value) {
  const ops::Instruction& instruction = program.LineOf(value).instruction;
  return instruction.form == Form::kInput ? static_cast<int>(instruction.ints[0]) : -1;
}

// For an op that needs a value as it expands.
Tensor Read(const Recipe& recipe, const Program& program, Id value, absl::Span<const Tensor> inputs,
            const ops::RunControl& control) {
  const int index = InputIndex(program, value);
  return index >= 0 ? inputs[index] : Evaluate(recipe, program, {value}, inputs, control).front();
}

ProgramBuilder BuilderFor(const Recipe& recipe, absl::Span<const Tensor> inputs,
                          const ops::RunControl& control) {
  const auto read = [&recipe, inputs, control](const Program& program, Id value) {
    return Read(recipe, program, value, inputs, control);
  };
  return {*recipe.backend, read, control};
}

}  // namespace

std::vector<Id> Expand(const GraphPart& source, ProgramBuilder& builder,
                       absl::Span<const TensorType> inputs) {
  const Graph& graph = *source.graph;
  ops::Tracer tracer(builder);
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
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    if (!ProducesAny(graph.nodes[index], source.needed)) continue;
    builder.SetOrigin(static_cast<int>(index));
    source.vocabulary->Expand(graph.nodes[index], tracer, values);
  }
  builder.SetOrigin(-1);
  std::vector<Id> outputs;
  outputs.reserve(source.outputs.size());
  for (const ValueId output : source.outputs) outputs.push_back(values[output].value());
  return outputs;
}

Plan Compile(const Recipe& recipe, absl::Span<const Tensor> inputs, ConstantCache& cache,
             const ops::RunControl& control) {
  ProgramBuilder builder = BuilderFor(recipe, inputs, control);
  const Program& program = builder.program();
  ops::Types input_types = ops::TypesOf(inputs);
  std::vector<Id> outputs = ExpandUnlessCancelled(recipe, builder, input_types);
  for (const ProgramBuilder::Guard& guard : builder.guards()) {
    if (InputIndex(program, guard.value) < 0) outputs.push_back(guard.value);
  }
  outputs = builder.Outputs(outputs);

  const KnownValues known =
      FoldConstants(program, outputs, cache, [&](absl::Span<const Id> values) {
        return Evaluate(recipe, program, values, inputs, control);
      });
  Plan plan = BuildPlan(recipe, program, outputs, known, recipe.memory_limit);
  plan.input_types = std::move(input_types);
  for (const ProgramBuilder::Guard& guard : builder.guards()) {
    const int index = InputIndex(program, guard.value);
    if (index >= 0) {
      plan.input_guards.emplace_back(index, guard.expected);
    } else {
      plan.result_guards.push_back(guard.expected);
    }
  }
  return plan;
}

std::string ListProgram(const Recipe& recipe, absl::Span<const Tensor> inputs) {
  ProgramBuilder builder = BuilderFor(recipe, inputs, {});
  const std::vector<Id> outputs = recipe.expand(builder, ops::TypesOf(inputs));
  return ToString(builder.program(), FindLive(builder.program(), outputs, {}).lines, outputs);
}

std::vector<TensorType> InferTypes(const Recipe& recipe, absl::Span<const TensorType> inputs,
                                   absl::FunctionRef<absl::Span<const Tensor>()> values,
                                   const ops::RunControl& control) {
  ProgramBuilder builder(
      *recipe.backend,
      [&](const Program& program, Id value) {
        const auto given = program.values[value].constant ? absl::Span<const Tensor>() : values();
        return Read(recipe, program, value, given, control);
      },
      control);
  return builder.program().TypesOf(ExpandUnlessCancelled(recipe, builder, inputs));
}

}  // namespace flatgrad::runtime
