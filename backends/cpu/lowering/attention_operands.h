// Finds attention's keys and values where they first lie, behind the copies that models make.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/strides.h"

namespace flatgrad::cpu {

inline Id FirstAlong(Id x, int64_t axis, ProgramBuilder& builder) {
  const TensorType type = {builder.TypeOf(x).dtype,
                           primitives::WithSize(builder.TypeOf(x).shape, axis, 1)};
  return builder.Emit({.form = Form::kSlice, .inputs = {x}, .ints = {axis, 0, 1}}, {type})[0];
}

// x is [heads..., keys, depth]. The result has one matrix for each group of heads that share it,
// along the last axis of the heads. Models repeat a matrix by a broadcast, which a reshape then has
// to copy. A copy that repeats nothing is looked through as well.
inline Id WithoutRepeats(Id x, ProgramBuilder& builder) {
  const Program& program = builder.program();
  const Layout layout = builder.LayoutOf(x);
  const int64_t heads = std::ssize(layout.shape) - 3;
  if (heads < 0) return x;
  if (layout.shape[heads] > 1 && layout.strides[heads] == 0) return FirstAlong(x, heads, builder);
  const ops::Instruction& maker = program.LineOf(x).instruction;
  if (maker.form != Form::kCast || builder.TypeOf(maker.inputs[0]).dtype != layout.dtype) return x;
  const Id original = maker.inputs[0];
  const Ints order = ops::MemoryOrder(layout.strides);
  if (!program.ShowsWholeRoot(builder.Transpose(x, order))) return x;

  const Layout source = builder.LayoutOf(original);
  int64_t group = 1;
  for (size_t axis = 0; axis < source.shape.size(); ++axis) {
    if (source.strides[axis] == 0) group *= source.shape[axis];
  }
  if (layout.shape[heads] % group != 0) return x;
  const Ints back = InversePermutation(order);
  const Shape distinct =
      Permuted(primitives::WithSize(layout.shape, heads, layout.shape[heads] / group), order);
  const int64_t within = back[heads] + 1;
  Shape split = distinct;
  split.insert(split.begin() + within, group);
  const std::optional<Ints> strides = ops::ReshapedStrides(source.shape, source.strides, split);
  if (!strides || (*strides)[within] != 0) return x;
  const Id first = FirstAlong(builder.Reshape(original, split), within, builder);
  return builder.Transpose(builder.Reshape(first, distinct), back);
}

// A cache of keys or values that has just grown.
struct Appended {
  Id past;
  Id fresh;
};

// If x [heads..., keys, depth] shows all of a concatenation of two pieces along the keys.
inline std::optional<Appended> FindAppended(Id x, ProgramBuilder& builder) {
  const Program& program = builder.program();
  const ops::Instruction& maker = program.LineOf(x).instruction;
  if (maker.form != Form::kConcat || maker.inputs.size() != 2 || !program.ShowsWholeRoot(x) ||
      builder.IsConstant(x)) {
    return std::nullopt;
  }
  const Shape& shape = builder.TypeOf(x).shape;
  const IntSpan from_axis =
      IntSpan(builder.TypeOf(program.values[x].root).shape).subspan(maker.ints[0]);
  if (from_axis != IntSpan(shape).last(2)) return std::nullopt;
  const auto piece = [&](Id given) {
    const int64_t keys = builder.TypeOf(given).shape[maker.ints[0]];
    return builder.Reshape(given, primitives::WithSize(shape, std::ssize(shape) - 2, keys));
  };
  return Appended{piece(maker.inputs[0]), piece(maker.inputs[1])};
}

}  // namespace flatgrad::cpu
