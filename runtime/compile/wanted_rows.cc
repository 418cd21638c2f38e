#include "runtime/compile/wanted_rows.h"

#include <algorithm>

#include "runtime/compile/dequantized.h"
#include "runtime/compile/stager.h"

namespace flatgrad::runtime {
namespace {

// Of a dense value, seen as [groups, length, its last axis]: the same rows of each group.
struct Rows {
  int64_t length = 1;
  int64_t begin = 0;
  int64_t end = 1;

  int64_t count() const { return end - begin; }
  // Gathering them costs a copy, so a small saving is not worth it.
  bool AreFew() const { return 2 * count() <= length; }
};

int64_t WidthOf(const TensorType& type) { return type.shape.empty() ? 1 : type.shape.back(); }

Shape Grouped(const TensorType& type, const Rows& rows) {
  return {type.size() / WidthOf(type) / rows.length, rows.length, WidthOf(type)};
}

// The rows of its root that a view shows. Its longest stride may step from group to group.
Rows RowsShown(const Program& program, Id value) {
  const Program::Value& view = program.values[value];
  const TensorType& root = program.values[view.root].type;
  if (view.root == value || view.constant || view.strides.empty() ||
      std::ranges::min(view.strides) < 0)
    return {};
  const int64_t width = WidthOf(root);
  const auto longest = std::ranges::max_element(view.strides) - view.strides.begin();
  const int64_t step = view.strides[longest];
  const int64_t across = (view.type.shape[longest] - 1) * step;
  int64_t last = view.offset;
  for (size_t axis = 0; axis < view.strides.size(); ++axis) {
    last += (view.type.shape[axis] - 1) * view.strides[axis];
  }
  const bool groups =
      last - across < step && step > width && step % width == 0 && root.size() % step == 0;
  if (!groups) return {root.size() / width, view.offset / width, last / width + 1};
  return {step / width, view.offset / width, (last - across) / width + 1};
}

class Narrower {
 public:
  explicit Narrower(ProgramBuilder& builder) : builder_(builder), program_(builder.program()) {}

  std::vector<Id> Run(std::vector<Id> outputs) {
    std::vector<int> lines = FindLive(program_, outputs, {}).lines;
    std::erase_if(lines, [&](int line) { return builder_.stager().HasRun(line); });
    wanted_.resize(program_.values.size());
    for (const Id output : outputs) Want(output, RowsShown(program_, output));
    bool pays = false;
    for (auto line = lines.rbegin(); line != lines.rend(); ++line)
      pays |= Visit(program_.lines[*line]);
    if (!pays) return outputs;
    for (const int line : lines) Rebuild(program_.lines[line]);
    builder_.SetOrigin(-1);
    for (Id& output : outputs) output = Moved(output);
    return outputs;
  }

 private:
  void Want(Id value, const Rows& rows) {
    std::optional<Rows>& wanted = wanted_[program_.values[value].root];
    if (wanted && wanted->length != rows.length) {
      wanted = Rows();
    } else if (wanted) {
      wanted = {rows.length, std::min(wanted->begin, rows.begin), std::max(wanted->end, rows.end)};
    } else {
      wanted = rows;
    }
  }

  // How many of a line's first operands have a row for each row of its result, which depends on
  // that row alone.
  size_t OperandsByRow(const Program::Line& line) const {
    const ops::Instruction& instruction = line.instruction;
    if (instruction.form == Form::kElement || instruction.form == Form::kCast)
      return instruction.inputs.size();
    for (int other = 1; other < line.result_count; ++other) {
      if (wanted_[line.first_result + other]) return 0;
    }
    const auto& primitive = instruction.primitive;
    return primitive && primitive->KeepsRowsApart(program_.TypesOf(instruction.inputs)) ? 1 : 0;
  }

  // Passes on what is wanted of a line's result. Returns whether a primitive's work shrinks.
  bool Visit(const Program::Line& line) {
    if (program_.values[line.first_result].constant) return false;
    std::optional<Rows>& rows = wanted_[line.first_result];
    const size_t by_row = rows && rows->AreFew() ? OperandsByRow(line) : 0;
    if (by_row > 0) narrowed_[line.first_result] = *rows;
    const Ids& inputs = line.instruction.inputs;
    for (size_t index = 0; index < inputs.size(); ++index) {
      const Id input = inputs[index];
      Want(input, index < by_row && HasItsRootsRows(input) ? *rows : RowsShown(program_, input));
    }
    return by_row > 0 && line.instruction.primitive;
  }

  bool HasItsRootsRows(Id value) const {
    return program_.ShowsWholeRoot(value) &&
           WidthOf(builder_.TypeOf(value)) == WidthOf(builder_.TypeOf(program_.values[value].root));
  }

  // The same view of what has taken its root's place. If that has only some rows, the view of the
  // others lies outside it, and must not be read.
  Id Moved(Id value) {
    const Id root = program_.values[value].root;
    const auto found = moved_.find(root);
    if (found == moved_.end()) return value;
    Id whole = found->second;
    if (const auto rows = narrowed_.find(root); rows != narrowed_.end()) {
      const Shape shape = Grouped(builder_.TypeOf(root), rows->second);
      whole = builder_.View(whole, shape, {rows->second.count() * shape[2], shape[2], 1},
                            program_.values[whole].offset - rows->second.begin * shape[2]);
    }
    return ViewOrCopyAlike(builder_, value, whole);
  }

  Id MovedRows(Id value, const Rows& rows) {
    const Id source = HasItsRootsRows(value) ? program_.values[value].root : value;
    const Id grouped = builder_.Reshape(Moved(source), Grouped(builder_.TypeOf(value), rows));
    return builder_.Slice(grouped, 1, rows.begin, rows.count());
  }

  void Rebuild(const Program::Line& line) {
    const auto found = narrowed_.find(line.first_result);
    const size_t by_row = found != narrowed_.end() ? OperandsByRow(line) : 0;
    builder_.SetOrigin(line.origin);
    ops::Instruction instruction = line.instruction;
    for (size_t index = 0; index < instruction.inputs.size(); ++index) {
      Id& input = instruction.inputs[index];
      input = index < by_row ? MovedRows(input, found->second) : Moved(input);
      if (index < by_row && instruction.primitive) input = builder_.Dense(input);
    }
    if (instruction.inputs == line.instruction.inputs) return;
    ops::Types types = program_.TypesOf(line.results());
    if (by_row > 0) types[0].shape = builder_.TypeOf(instruction.inputs[0]).shape;
    const Ids results = instruction.primitive
                            ? builder_.Add(instruction.primitive, instruction.inputs)
                            : builder_.Emit(instruction, types);
    for (int index = 0; index < line.result_count; ++index) {
      moved_[line.first_result + index] = builder_.Dense(results[index]);
    }
  }

  ProgramBuilder& builder_;
  const Program& program_;
  // All by dense value.
  std::vector<std::optional<Rows>> wanted_;
  absl::flat_hash_map<Id, Rows> narrowed_;
  absl::flat_hash_map<Id, Id> moved_;
};

}  // namespace

std::vector<Id> KeepWantedRows(ProgramBuilder& builder, std::vector<Id> outputs) {
  return Narrower(builder).Run(std::move(outputs));
}

}  // namespace flatgrad::runtime
