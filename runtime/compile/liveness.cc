#include "runtime/compile/liveness.h"

#include <algorithm>

namespace flatgrad::runtime {

Liveness FindLive(const Program& program, absl::Span<const Id> outputs, const KnownValues& known) {
  Liveness live{std::vector<bool>(program.values.size())};
  std::vector<bool> runs(program.lines.size());
  const auto need = [&](Id id) {
    const Program::Value& value = program.values[id];
    const Form form = program.FormOf(id);
    if (form == Form::kInput || form == Form::kConstant || value.type.size() == 0) return;
    if (value.constant && known.contains(value.root)) return;
    live.computed[value.root] = true;
    runs[value.line] = true;
  };
  for (const Id output : outputs) need(output);
  for (int line = static_cast<int>(runs.size()); line-- > 0;) {
    if (!runs[line]) continue;
    live.lines.push_back(line);
    for (const Id input : program.lines[line].instruction.inputs) need(input);
  }
  std::ranges::reverse(live.lines);
  return live;
}

}  // namespace flatgrad::runtime
