#include "flatgrad/runtime/compile/compile.h"

#include "flatgrad/ops/tracer.h"
#include "flatgrad/runtime/compile/lower.h"
#include "flatgrad/runtime/compile/place.h"
#include "flatgrad/runtime/compile/program_builder.h"
#include "flatgrad/runtime/compile/schedule.h"
#include "flatgrad/runtime/compile/verify.h"
#include "flatgrad/runtime/execute/execution.h"

namespace flatgrad::runtime {
namespace {

Plan BuildPlan(const Source& source, const Program& program, absl::Span<const Id> outputs,
               const KnownValues& known) {
  Plan plan = Lower(program, outputs, known);
  plan.graph = source.graph;
  Schedule(plan, ArenaThreads());
  Place(plan);
  OrRefuse(VerifyPlan(plan));
  const int64_t needed = plan.arena_bytes + ArenaThreads() * plan.thread_scratch_bytes;
  if (source.memory_limit > 0 && needed > source.memory_limit) {
    RefuseWith(absl::StatusCode::kResourceExhausted,
               absl::StrCat("the run needs ", needed, " bytes of working memory, but the limit is ",
                            source.memory_limit));
  }
  return plan;
}

// Runs the part of a program that some computed values need.
std::vector<Tensor> Evaluate(const Source& source, const Program& program,
                             absl::Span<const Id> values, absl::Span<const Tensor> inputs) {
  const Plan plan = BuildPlan(source, program, values, {});
  std::vector<Tensor> results;
  Execution(plan).Run(inputs, results);
  return results;
}

std::vector<Id> Expand(const Source& source, absl::Span<const Tensor> inputs,
                       ProgramBuilder& builder) {
  const Graph& graph = *source.graph;
  ops::Tracer tracer(builder);
  std::vector<ops::Expr> values(graph.value_count());
  for (size_t index = 0; index < inputs.size(); ++index) {
    values[source.fed[index]->value] =
        tracer.Wrap(builder.Input(static_cast<int>(index), inputs[index].type()));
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

// The index of the fed tensor that a dense value is, or -1.
int InputIndex(const Program& program, Id value) {
  const ops::Instruction& instruction = program.LineOf(value).instruction;
  return instruction.form == Form::kInput ? static_cast<int>(instruction.ints[0]) : -1;
}

}  // namespace

Plan Compile(const Source& source, absl::Span<const Tensor> inputs, ConstantCache& cache) {
  ProgramBuilder builder([&](const Program& program, Id value) {
    const int index = InputIndex(program, value);
    return index >= 0 ? inputs[index] : Evaluate(source, program, {value}, inputs).front();
  });
  const Program& program = builder.program();
  std::vector<Id> outputs = Expand(source, inputs, builder);
  for (const ProgramBuilder::Guard& guard : builder.guards()) {
    if (InputIndex(program, guard.value) < 0) outputs.push_back(guard.value);
  }
  outputs = builder.Outputs(outputs);

  const KnownValues known = FoldConstants(
      program, outputs, cache,
      [&](absl::Span<const Id> values) { return Evaluate(source, program, values, inputs); });
  Plan plan = BuildPlan(source, program, outputs, known);
  for (const Tensor& input : inputs) plan.input_types.push_back(input.type());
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

}  // namespace flatgrad::runtime
