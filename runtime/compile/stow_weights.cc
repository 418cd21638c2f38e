#include "runtime/compile/stow_weights.h"

#include "graph/stowage.h"
#include "ops/primitives/interpret.h"
#include "ops/primitives/strides.h"

namespace flatgrad::runtime {
namespace {

using Restore = Stowage::Restore;

// A weight is widened, joined with its siblings, copied and packed. The walk must also end soon
// where lines share their operands.
constexpr int kMaxLinesBack = 4;

void StowBehindRoot(const Program& program, Id root, const Restore& restore, int lines_left);

// `restore` gives the view's elements, dense.
void StowBehindView(const Program& program, Id id, Restore restore, int lines_left) {
  const Program::Value& view = program.values[id];
  const Ints order = ops::MemoryOrder(view.strides);
  const Shape shape = Permuted(view.type.shape, order);
  const ops::Layout in_memory = {{view.type.dtype, shape}, Permuted(view.strides, order)};
  if (!in_memory.IsDense() || view.type.size() != program.values[view.root].type.size()) return;
  if (!view.layout().IsDense()) {
    restore = [restore, shape, strides = Permuted(DenseStrides(view.type.shape), order)] {
      return ops::GatherStrided(restore(), shape, strides, 0);
    };
  }
  StowBehindRoot(
      program, view.root,
      [restore, whole = program.values[view.root].type.shape] { return restore().Reshaped(whole); },
      lines_left);
}

void StowBehindRoot(const Program& program, Id root, const Restore& restore, int lines_left) {
  const Program::Line& line = program.LineOf(root);
  const ops::Instruction& instruction = line.instruction;
  if (instruction.form == Form::kConstant) {
    if (Stowage* stowage = program.ConstantOf(root).stowage()) stowage->Stow(restore);
    return;
  }
  if (lines_left-- == 0 || root != line.first_result) return;
  const Program::Value& result = program.values[root];
  const Id first = instruction.inputs[0];
  const TensorType& type = program.values[first].type;
  if (instruction.form == Form::kPrimitive && instruction.primitive->Unpacks()) {
    const auto unpack = [restore, type, primitive = instruction.primitive] {
      Tensor operand = Tensor::Uninitialized(type);
      primitive->Unpack(restore(), operand);
      return operand;
    };
    StowBehindView(program, first, unpack, lines_left);
  } else if (instruction.form == Form::kCast) {
    const DType from = type.dtype;
    if (result.type.dtype != from && !(IsHalf(from) && result.type.dtype == kFloat32)) return;
    StowBehindView(
        program, first, [restore, from] { return restore().Cast(from); }, lines_left);
  } else if (instruction.form == Form::kConcat) {
    const int64_t axis = instruction.ints[0];
    int64_t offset = 0;
    for (const Id piece : instruction.inputs) {
      const Shape& shape = program.values[piece].type.shape;
      const auto cut = [restore, shape, strides = result.strides, offset] {
        return ops::GatherStrided(restore(), shape, strides, offset);
      };
      StowBehindView(program, piece, cut, lines_left);
      offset += shape[axis] * result.strides[axis];
    }
  }
}

}  // namespace

void StowSourcesOf(const Program& program, Id root, const Tensor& value) {
  StowBehindRoot(
      program, root, [value] { return value; }, kMaxLinesBack);
}

}  // namespace flatgrad::runtime
