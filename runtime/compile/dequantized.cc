#include "runtime/compile/dequantized.h"

#include <algorithm>

#include "ops/primitives/strides.h"

namespace flatgrad::runtime {
namespace {

using ops::ElementOp;

// A cast, a zero point and a scale take three, and the rest is for copies and further factors.
constexpr int kMaxLines = 8;

class Search {
 public:
  explicit Search(ProgramBuilder& builder) : builder_(builder), program_(builder.program()) {}

  std::optional<Dequantized> Find(Id value, int lines, bool joins) {
    if (lines == 0 || builder_.TypeOf(value).dtype != kFloat32) return std::nullopt;
    const std::optional<Dequantized> whole =
        FindRoot(program_.values[value].root, lines - 1, joins);
    if (!whole) return std::nullopt;
    const std::optional<Id> zero = ViewAlike(builder_, value, whole->zero);
    const std::optional<Id> scale = ViewAlike(builder_, value, whole->scale);
    if (!zero || !scale) return std::nullopt;
    return Dequantized{ViewOrCopyAlike(builder_, value, whole->bytes), *zero, *scale};
  }

 private:
  std::optional<Dequantized> FindRoot(Id root, int lines, bool joins) {
    const ops::Instruction& source = program_.LineOf(root).instruction;
    const Ids& in = source.inputs;
    if (source.form == Form::kCast) {
      const TensorType& type = builder_.TypeOf(in[0]);
      if (type.dtype != kInt8 && type.dtype != kUInt8) return Find(in[0], lines, joins);
      return Dequantized{in[0], Full(builder_, type, 0), Full(builder_, builder_.TypeOf(root), 1)};
    }
    if (source.form == Form::kConcat && joins) return FindJoined(root, lines);
    if (source.form != Form::kElement) return std::nullopt;
    if (source.element_op() == ElementOp::kSubtract) {
      std::optional<Dequantized> found = FindIntegers(in[0], lines, joins);
      const std::optional<Id> zero =
          found ? AsZero(in[1], builder_.TypeOf(found->bytes).dtype) : std::nullopt;
      if (!zero) return std::nullopt;
      found->zero = *zero;
      return found;
    }
    if (source.element_op() != ElementOp::kMultiply) return std::nullopt;
    const bool first_repeats =
        !builder_.LayoutOf(in[0]).IsDense() && builder_.LayoutOf(in[1]).IsDense();
    std::optional<Dequantized> found = Find(in[first_repeats ? 1 : 0], lines, joins);
    if (found)
      found->scale =
          builder_.Element(ElementOp::kMultiply, {found->scale, in[first_repeats ? 0 : 1]});
    return found;
  }

  // Bytes that are only cast.
  std::optional<Dequantized> FindIntegers(Id value, int lines, bool joins) {
    const std::optional<Dequantized> found = Find(value, lines, joins);
    const bool plain =
        found && builder_.Uniform(found->zero) == 0.0 && builder_.Uniform(found->scale) == 1.0;
    return plain ? found : std::nullopt;
  }

  // The floats in that dtype, if it holds them. The cast of a few constants has been folded.
  std::optional<Id> AsZero(Id floats, DType dtype) {
    if (program_.FormOf(floats) != Form::kConstant) {
      const std::optional<Dequantized> found = FindIntegers(floats, 1, /*joins=*/false);
      if (!found || builder_.TypeOf(found->bytes).dtype != dtype) return std::nullopt;
      return found->bytes;
    }
    const Tensor stored = program_.ConstantOf(floats).Resident();
    if (!stored.Cast(dtype).Cast(kFloat32).Identical(stored)) return std::nullopt;
    return Cast(builder_, floats, dtype);
  }

  // Element-wise work on a concatenation is done piece by piece.
  std::optional<Dequantized> FindJoined(Id root, int lines) {
    ops::Instruction joined = program_.LineOf(root).instruction;
    std::optional<std::pair<Id, Id>> shared;
    for (Id& piece : joined.inputs) {
      const std::optional<Dequantized> found = Find(piece, lines, /*joins=*/false);
      if (!found) return std::nullopt;
      const std::optional<Id> zero = Repeated(builder_, found->zero);
      const std::optional<Id> scale = Repeated(builder_, found->scale);
      if (!zero || !scale || (shared && *shared != std::pair(*zero, *scale))) return std::nullopt;
      shared = {*zero, *scale};
      piece = found->bytes;
    }
    const Shape& shape = builder_.TypeOf(root).shape;
    const TensorType type = {builder_.TypeOf(shared->first).dtype, shape};
    return Dequantized{builder_.Emit(std::move(joined), {type})[0],
                       builder_.Broadcast(shared->first, shape),
                       builder_.Broadcast(shared->second, shape)};
  }

  ProgramBuilder& builder_;
  const Program& program_;
};

}  // namespace

std::optional<Dequantized> FindDequantized(ProgramBuilder& builder, Id value) {
  return Search(builder).Find(value, kMaxLines, /*joins=*/true);
}

Id Dequantize(ProgramBuilder& builder, const Dequantized& parts) {
  const Id steps = builder.Element(ElementOp::kSubtract, {Cast(builder, parts.bytes, kFloat32),
                                                          Cast(builder, parts.zero, kFloat32)});
  return builder.Element(ElementOp::kMultiply, {steps, parts.scale});
}

// A place in the root is a number whose digits are the places on the coalesced axes of `other`.
// Each axis of the view must move one digit only, and no digit may overflow.
std::optional<Id> ViewAlike(ProgramBuilder& builder, Id view, Id other) {
  const Program::Value& pattern = builder.program().values[view];
  if (pattern.root == view) return other;
  const Program::Value& target = builder.program().values[other];
  const ops::Traversal digits = ops::Coalesce(target.type.shape, target.strides);
  Ints strides(pattern.strides.size());
  int64_t offset = target.offset;
  int64_t unit = 1;
  for (size_t digit = digits.sizes.size(); digit-- > 0; unit *= digits.sizes[digit]) {
    int64_t highest = pattern.offset / unit % digits.sizes[digit];
    offset += highest * digits.strides[digit];
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const int64_t stride = pattern.strides[axis];
      if (stride < 0) return std::nullopt;
      if (stride < unit || stride >= unit * digits.sizes[digit]) continue;
      highest += (pattern.type.shape[axis] - 1) * (stride / unit);
      if (stride % unit != 0 || highest >= digits.sizes[digit]) return std::nullopt;
      strides[axis] = stride / unit * digits.strides[digit];
    }
  }
  return builder.View(other, pattern.type.shape, std::move(strides), offset);
}

Id ViewOrCopyAlike(ProgramBuilder& builder, Id view, Id other) {
  if (const std::optional<Id> alike = ViewAlike(builder, view, other)) return *alike;
  const Program::Value& pattern = builder.program().values[view];
  const Id dense = builder.Dense(other);
  return builder.View(dense, pattern.type.shape, pattern.strides,
                      builder.program().values[dense].offset + pattern.offset);
}

std::optional<Id> Repeated(ProgramBuilder& builder, Id value, std::optional<size_t> axis) {
  const Program::Value& view = builder.program().values[value];
  for (size_t other = 0; other < view.strides.size(); ++other) {
    if (other != axis && view.strides[other] != 0) return std::nullopt;
  }
  if (!axis) return builder.View(value, {}, {}, view.offset);
  return builder.View(value, {view.type.shape[*axis]}, {view.strides[*axis]}, view.offset);
}

Id Cast(ProgramBuilder& builder, Id value, DType dtype) {
  const TensorType type = {dtype, builder.TypeOf(value).shape};
  return builder.Emit({.form = Form::kCast, .inputs = {value}}, {type})[0];
}

Id Full(ProgramBuilder& builder, const TensorType& type, double number) {
  return builder.Broadcast(builder.Constant(Tensor::Scalar(type.dtype, number)), type.shape);
}

}  // namespace flatgrad::runtime
