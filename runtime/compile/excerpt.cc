#include "runtime/compile/excerpt.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"

namespace flatgrad::runtime {
namespace {

class Copier {
 public:
  Copier(const Program& whole, AtHand given, const KnownValues& known)
      : whole_(whole), given_(given), known_(known) {}

  Excerpt Run(absl::Span<const Id> outputs) && {
    const auto at_hand = [&](Id root) { return given_(root) || known_.contains(root); };
    for (const int index : LinesBehind(whole_, outputs, at_hand)) {
      Program::Line line = whole_.lines[index];
      for (Id& input : line.instruction.inputs) input = CopyOf(input);
      const Ids results = line.results();
      Id copy = AddLine(std::move(line), results);
      for (const Id result : results) {
        if (!at_hand(result)) copies_[result] = copy;
        ++copy;
      }
    }
    for (const Id output : outputs) excerpt_.outputs.push_back(CopyOf(output));
    return std::move(excerpt_);
  }

 private:
  // Returns the first of its results.
  Id AddLine(Program::Line line, absl::Span<const Id> results) {
    Program& part = excerpt_.program;
    line.first_result = static_cast<Id>(part.values.size());
    for (const Id result : results) {
      Program::Value value = whole_.values[result];
      value.root = static_cast<Id>(part.values.size());
      value.line = static_cast<int>(part.lines.size());
      part.values.push_back(std::move(value));
    }
    return part.lines.emplace_back(std::move(line)).first_result;
  }

  Id AddLeaf(Id root) {
    if (!whole_.values[root].constant) {
      excerpt_.inputs.push_back(root);
      return AddLine({{.form = Form::kInput, .ints = {std::ssize(excerpt_.inputs) - 1}}}, {root});
    }
    std::vector<Tensor>& constants = excerpt_.program.constants;
    const auto found = known_.find(root);
    constants.push_back(found != known_.end() ? found->second : whole_.ConstantOf(root));
    return AddLine({{.form = Form::kConstant, .ints = {std::ssize(constants) - 1}}}, {root});
  }

  Id CopyOf(Id id) {
    if (const auto found = copies_.find(id); found != copies_.end()) return found->second;
    Program::Value view = whole_.values[id];
    if (view.root == id) return copies_[id] = AddLeaf(id);
    auto& values = excerpt_.program.values;
    view.root = CopyOf(view.root);
    view.line = values[view.root].line;
    values.push_back(std::move(view));
    return copies_[id] = static_cast<Id>(values.size()) - 1;
  }

  const Program& whole_;
  const AtHand given_;
  const KnownValues& known_;
  absl::flat_hash_map<Id, Id> copies_;
  Excerpt excerpt_;
};

}  // namespace

std::vector<int> LinesBehind(const Program& program, absl::Span<const Id> values, AtHand at_hand) {
  absl::flat_hash_set<int> seen;
  std::vector<int> lines;
  const auto need = [&](Id id) {
    const Program::Value& value = program.values[id];
    const Form form = program.FormOf(id);
    if (form == Form::kInput || form == Form::kConstant || at_hand(value.root)) return;
    if (seen.insert(value.line).second) lines.push_back(value.line);
  };
  std::ranges::for_each(values, need);
  // The list grows on the way.
  for (size_t next = 0; next < lines.size(); ++next) {
    std::ranges::for_each(program.lines[lines[next]].instruction.inputs, need);
  }
  std::ranges::sort(lines);
  return lines;
}

Excerpt TakeExcerpt(const Program& program, absl::Span<const Id> outputs, AtHand given,
                    const KnownValues& known) {
  return Copier(program, given, known).Run(outputs);
}

}  // namespace flatgrad::runtime
