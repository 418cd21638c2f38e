#include "runtime/compile/donations.h"

#include <algorithm>

namespace flatgrad::runtime {
namespace {

// The input of which `output` is an updated copy, or -1.
Id UpdatedInput(const Program& program, Id output) {
  const Program::Line& line = program.LineOf(output);
  const ops::Instruction& instruction = line.instruction;
  if (!instruction.primitive || program.values[output].root != line.first_result) return -1;
  const int operand = instruction.primitive->updated_operand();
  if (operand < 0 || operand >= std::ssize(instruction.inputs)) return -1;
  const Id updated = instruction.inputs[operand];
  const bool is_input = program.FormOf(updated) == Form::kInput && program.ShowsWholeRoot(updated);
  return is_input ? program.values[updated].root : -1;
}

}  // namespace

std::vector<Donation> FindDonations(const Program& program, absl::Span<const Id> outputs,
                                    AtHand at_hand) {
  absl::flat_hash_map<Id, std::vector<int>> readers;  // Once for each operand, in order.
  for (const Id output : outputs) {
    if (const Id input = UpdatedInput(program, output); input >= 0) readers.try_emplace(input);
  }
  if (readers.empty()) return {};
  for (const int line : LinesBehind(program, outputs, at_hand)) {
    for (const Id operand : program.lines[line].instruction.inputs) {
      const auto found = readers.find(program.values[operand].root);
      if (found != readers.end()) found->second.push_back(line);
    }
  }
  std::vector<Donation> donations;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const Id input = UpdatedInput(program, outputs[index]);
    if (input < 0) continue;
    const int updater = program.values[outputs[index]].line;
    absl::Span<const int> others = readers.at(input);
    if (others.back() != updater) continue;
    others.remove_suffix(1);
    if (!others.empty()) {
      const std::vector<int> before =
          LinesBehind(program, program.lines[updater].instruction.inputs, at_hand);
      const auto is_before = [&](int line) { return std::ranges::binary_search(before, line); };
      if (!std::ranges::all_of(others, is_before)) continue;
    }
    donations.push_back({index, static_cast<int>(program.LineOf(input).instruction.ints[0])});
  }
  return donations;
}

}  // namespace flatgrad::runtime
