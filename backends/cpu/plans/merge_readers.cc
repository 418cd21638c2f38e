// Lets kernels take in the lines that alone read their results, and those that they alone read.
#include "backends/cpu/plans/passes.h"

namespace flatgrad::cpu {

std::optional<Program> MergeReaders(const Program& given, absl::Span<const Id> outputs,
                                    const runtime::KnownValues& known, const Lowerings& lowerings) {
  const runtime::Liveness live = runtime::FindLive(given, outputs, known);
  std::vector<int> readers(given.values.size());
  for (const Id output : outputs) ++readers[given.values[output].root];
  for (const int line : live.lines) {
    for (const Id input : given.lines[line].instruction.inputs) ++readers[given.values[input].root];
  }
  std::optional<Program> changed;
  for (const int line : live.lines) {
    const Program& program = changed ? *changed : given;
    const Program::Line& reader = program.lines[line];
    if (const ops::Primitive* own = reader.instruction.primitive.get()) {
      const Lowerings::Rule* rule =
          lowerings.Find(*own, program.values[reader.instruction.inputs[0]].type.dtype);
      if (auto all = rule != nullptr && rule->take_in
                         ? rule->take_in(*own, {program, reader, readers})
                         : std::nullopt) {
        if (!changed) changed = given;
        changed->lines[line].instruction = *std::move(all);
        continue;
      }
    }
    for (size_t operand = 0; operand < reader.instruction.inputs.size(); ++operand) {
      const Id value = reader.instruction.inputs[operand];
      const Id root = program.values[value].root;
      const Program::Line& source = program.LineOf(value);
      if (source.instruction.form != Form::kPrimitive || source.result_count > 1 ||
          readers[root] > 1 || !live.computed[root] || source.recomputes != reader.recomputes) {
        continue;
      }
      const ops::Primitive& primitive = *source.instruction.primitive;
      const Lowerings::Rule* rule =
          lowerings.Find(primitive, program.values[source.instruction.inputs[0]].type.dtype);
      if (rule == nullptr || !rule->merge || !program.ShowsWholeRoot(value)) continue;
      std::optional<ops::Instruction> both =
          rule->merge(primitive, {program, source, reader, operand});
      if (!both) continue;
      // It stands in the reader's place, where all that it reads is there. The source is left
      // unread.
      if (!changed) changed = given;
      changed->lines[line].instruction = *std::move(both);
      changed->lines[line].origin = source.origin;
      break;
    }
  }
  return changed;
}

}  // namespace flatgrad::cpu
