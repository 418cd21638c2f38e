#include "runtime/compile/on_host.h"

#include <algorithm>

#include "runtime/compile/stager.h"

namespace flatgrad::runtime {

bool MayChangeBackend(const Program& program) {
  return std::ranges::none_of(program.lines, [](const Program::Line& line) {
    return line.instruction.primitive && line.instruction.primitive->needs_its_backend();
  });
}

Plan CompileOnHost(const Program& program, absl::Span<const Id> outputs,
                   std::shared_ptr<const Graph> graph) {
  const Recipe recipe = {.graph = std::move(graph), .backend = &HostBackend()};
  const auto no_values = [] { return absl::Span<const Tensor>(); };
  RunMemory memory;
  Stager stager(recipe, no_values, memory, {}, {});
  ProgramBuilder builder(HostBackend(), stager);

  std::vector<Id> twins(program.values.size());  // Of the dense values.
  const auto twin_of = [&](Id id) {
    const Program::Value& view = program.values[id];
    if (view.type.size() == 0) return builder.Constant(Tensor::Zeros(view.type));
    const Id root = twins[view.root];
    return builder.View(root, view.type.shape, view.strides,
                        builder.program().values[root].offset + view.offset);
  };
  const int64_t input_count = std::ranges::count(
      program.lines, Form::kInput, [](const Program::Line& line) { return line.instruction.form; });
  for (const Program::Line& line : program.lines) {
    ops::Instruction instruction = line.instruction;
    const ops::Types types = program.TypesOf(line.results());
    if (instruction.form == Form::kInput || instruction.form == Form::kConstant) {
      const int64_t index =
          instruction.ints[0] + (instruction.form == Form::kInput ? 0 : input_count);
      twins[line.first_result] = builder.Input(static_cast<int>(index), types[0]);
      continue;
    }
    builder.SetOrigin(recipe.graph ? line.origin : -1);
    for (Id& input : instruction.inputs) input = twin_of(input);
    std::ranges::copy(builder.Dense(builder.Emit(std::move(instruction), types)),
                      twins.begin() + line.first_result);
  }
  std::vector<Id> results;
  for (const Id output : outputs) results.push_back(twin_of(output));
  results = builder.Outputs(results);
  return std::move(stager).Finish(builder.program(), results);
}

}  // namespace flatgrad::runtime
