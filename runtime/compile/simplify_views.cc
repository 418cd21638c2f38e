// ProgramBuilder's rules for views and concatenations.
#include <algorithm>

#include "absl/hash/hash.h"
#include "ops/primitives/strides.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::runtime {

size_t ProgramBuilder::ViewKey::operator()(Id view) const {
  const Program::Value& value = program->values[view];
  return absl::HashOf(value.root, value.offset, value.type.shape, value.strides);
}

bool ProgramBuilder::ViewKey::operator()(Id a, Id b) const {
  const Program::Value& first = program->values[a];
  const Program::Value& second = program->values[b];
  return first.root == second.root && first.offset == second.offset &&
         first.type.shape == second.type.shape && first.strides == second.strides;
}

Id ProgramBuilder::View(Id of, Shape shape, Ints strides, int64_t offset) {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) strides[axis] = 0;
  }
  const Program::Value& root = at(at(of).root);
  if (offset == 0 && shape == root.type.shape && strides == root.strides) return root.root;
  const Id fresh = static_cast<Id>(program_.values.size());
  program_.values.push_back({{root.type.dtype, std::move(shape)},
                             std::move(strides),
                             offset,
                             root.root,
                             root.line,
                             root.constant});
  const Id kept = *views_.insert(fresh).first;
  if (kept != fresh) program_.values.pop_back();
  return kept;
}

Id ProgramBuilder::Reshape(Id x, const Shape& shape) {
  if (std::optional<Ints> strides = ops::ReshapedStrides(TypeOf(x).shape, at(x).strides, shape)) {
    return View(x, shape, *std::move(strides), at(x).offset);
  }
  return View(Copy(x), shape, DenseStrides(shape), 0);
}

Id ProgramBuilder::Broadcast(Id x, const Shape& shape) {
  if (TypeOf(x).shape == shape) return x;
  return View(x, shape, ops::BroadcastStrides(TypeOf(x).shape, at(x).strides, shape), at(x).offset);
}

Id ProgramBuilder::Transpose(Id x, IntSpan permutation) {
  if (std::ranges::is_sorted(permutation)) return x;
  return View(x, Permuted(TypeOf(x).shape, permutation), Permuted(at(x).strides, permutation),
              at(x).offset);
}

const ProgramBuilder::Pieces* ProgramBuilder::PiecesOf(Id value) const {
  const auto found = pieces_.find(value);
  return found == pieces_.end() ? nullptr : found->second.get();
}

Id ProgramBuilder::Slice(Id x, int axis, int64_t start, int64_t count, int64_t step) {
  // A slice that lies within one piece of a concatenation needs only that piece.
  for (const Pieces* pieces; (pieces = PiecesOf(x)) != nullptr && pieces->axis == axis;) {
    const auto* end = std::ranges::upper_bound(pieces->ends, start);
    const Id piece = pieces->values[end - pieces->ends.begin()];
    const int64_t begin = *end - TypeOf(piece).shape[axis];
    const int64_t last = start + (count - 1) * step;
    if (last < begin || last >= *end) break;
    x = piece;
    start -= begin;
  }
  const auto narrow = [&](Id whole) {
    Shape shape = TypeOf(whole).shape;
    Ints strides = at(whole).strides;
    const int64_t offset = at(whole).offset + start * strides[axis];
    shape[axis] = count;
    strides[axis] *= step;
    return View(whole, std::move(shape), std::move(strides), offset);
  };
  // Widening only the slice keeps the wide copy out of memory.
  const ops::Instruction& source = program_.LineOf(x).instruction;
  if (at(x).root == x && source.form == Form::kCast && count < TypeOf(x).shape[axis] &&
      SizeOf(TypeOf(source.inputs[0]).dtype) < SizeOf(TypeOf(x).dtype)) {
    const Id slice = narrow(source.inputs[0]);
    return Element({.form = Form::kCast, .inputs = {slice}},
                   {TypeOf(x).dtype, TypeOf(slice).shape});
  }
  return narrow(x);
}

// Pieces that follow one another in one root are a view of it.
std::optional<Id> ProgramBuilder::Rejoin(const Ids& pieces, int axis, const Shape& shape) {
  const Program::Value& first = at(pieces[0]);
  Ints strides = first.strides;
  if (first.type.shape[axis] == 1) strides[axis] = at(pieces[1]).offset - first.offset;
  int64_t offset = first.offset;
  for (const Id id : pieces) {
    const Program::Value& piece = at(id);
    Ints own = piece.strides;
    if (piece.type.shape[axis] == 1) own[axis] = strides[axis];
    if (piece.root != first.root || piece.offset != offset || own != strides) return std::nullopt;
    offset += piece.type.shape[axis] * strides[axis];
  }
  return View(pieces[0], shape, std::move(strides), first.offset);
}

Id ProgramBuilder::Concat(const Ids& given, int axis) {
  Pieces pieces{axis};
  TensorType type = TypeOf(given.front());
  type.shape[axis] = 0;
  for (const Id piece : given) {
    if (TypeOf(piece).size() == 0) continue;
    pieces.values.push_back(piece);
    pieces.ends.push_back(type.shape[axis] += TypeOf(piece).shape[axis]);
  }
  if (pieces.values.size() == 1) return pieces.values.front();
  if (const std::optional<Id> view = Rejoin(pieces.values, axis, type.shape)) return *view;

  const Ints order = CommonOrder(pieces.values);
  const Ints inverse = InversePermutation(order);
  ops::Instruction instruction{.form = Form::kConcat, .ints = {inverse[axis]}};
  for (const Id piece : pieces.values) instruction.inputs.push_back(Transpose(piece, order));
  type.shape = Permuted(type.shape, order);
  const Id joined = Transpose(FoldOrAddLine(std::move(instruction), {type}).front(), inverse);
  if (!IsConstant(joined)) pieces_.try_emplace(joined, std::make_unique<Pieces>(std::move(pieces)));
  return joined;
}

}  // namespace flatgrad::runtime
