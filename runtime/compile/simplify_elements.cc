// ProgramBuilder's rules for element-wise work and reductions. None changes a result by more than
// the sign of a zero in a gradient, or the order of a sum.
#include <algorithm>
#include <cmath>

#include "base/joined.h"
#include "ops/primitives/indexed.h"
#include "ops/primitives/strides.h"
#include "runtime/compile/program_builder.h"

namespace flatgrad::runtime {
namespace {

using ops::ElementOp;
using ops::ReduceOp;
using enum ElementOp;

// Working on the pieces of a concatenation multiplies the steps, and saves a pass over memory. That
// pays once a piece takes longer than a step's overhead of about 100 ns.
constexpr int64_t kMinPieceElements = 2048;
// A reduction of so few terms takes less as ops on its slices than its accumulators would.
constexpr int64_t kMaxSlicedTerms = 4;

bool IsPowerOfTwo(double value) {
  int exponent = 0;
  return std::frexp(std::fabs(value), &exponent) == 0.5 && std::abs(exponent) < 100;
}

bool IsPlusZero(std::optional<double> value) { return value == 0.0 && !std::signbit(*value); }

// The line that adds updates to zeros, if `value` shows all that it gives.
const ops::Instruction* SparseSum(const Program& program, Id value) {
  const ops::Instruction& maker = program.LineOf(value).instruction;
  const bool fits = maker.primitive && maker.primitive->kind() == typeid(primitives::Put) &&
                    maker.primitive->as<primitives::Put>().combine == primitives::Combine::kAdd &&
                    maker.inputs.size() == 2 && program.ShowsWholeRoot(value);
  return fits ? &maker : nullptr;
}

}  // namespace

Id ProgramBuilder::Element(ElementOp op, Ids operands) {
  const TensorType& type = TypeOf(operands.front());
  return Element(
      {.form = Form::kElement, .inputs = std::move(operands), .code = static_cast<uint8_t>(op)},
      type);
}

// The memory order that most of the operands share. Broadcast operands have no say.
Ints ProgramBuilder::CommonOrder(const Ids& operands) const {
  Ints best = Iota(std::ssize(TypeOf(operands.front()).shape));
  if (best.size() < 2) return best;
  Ints candidate = best;
  int lead = 0;  // Boyer and Moore's vote, in which a computed value outweighs a fed or stored one.
  for (const Id operand : operands) {
    const Program::Value& value = at(operand);
    if (std::ranges::count(value.strides, 0) != std::ranges::count(value.type.shape, 1)) continue;
    const int weight = value.constant || program_.FormOf(operand) == Form::kInput ? 2 : 3;
    Ints order = ops::MemoryOrder(value.strides);
    if (order == candidate) {
      lead += weight;
    } else if (weight > lead) {
      candidate = std::move(order);
      lead = weight - lead;
    } else {
      lead -= weight;
    }
  }
  return candidate;
}

std::optional<Id> ProgramBuilder::ApplyIdentities(const ops::Instruction& instruction,
                                                  const TensorType& type) {
  const Ids& in = instruction.inputs;
  const ops::Instruction& source = program_.LineOf(in[0]).instruction;
  const bool direct = at(in[0]).root == in[0];
  if (instruction.form == Form::kCast) {
    const bool undoes_widening = direct && source.form == Form::kCast && IsHalf(type.dtype) &&
                                 TypeOf(in[0]).dtype == kFloat32 &&
                                 TypeOf(source.inputs[0]).dtype == type.dtype;
    return undoes_widening ? std::optional(source.inputs[0]) : std::nullopt;
  }
  const std::optional<double> first = Uniform(in[0]);
  const std::optional<double> second = in.size() > 1 ? Uniform(in[1]) : std::nullopt;
  // The operands of the op that makes a value, if it is that op's very result.
  const auto made_by = [&](Id value, ElementOp op) -> const Ids* {
    const ops::Instruction& maker = program_.LineOf(value).instruction;
    const bool fits = at(value).root == value && maker.form == Form::kElement;
    return fits && maker.element_op() == op ? &maker.inputs : nullptr;
  };
  switch (instruction.element_op()) {
    case kNeg:
      if (const Ids* negated = made_by(in[0], kNeg)) return negated->front();
      break;
    case kAdd:
      for (const int side : {1, 0}) {
        const Ids* negated = made_by(in[side], kNeg);
        if (negated != nullptr) return Element(kSubtract, {in[1 - side], negated->front()});
        // A table's gradients from several uses are added up in one array.
        const ops::Instruction* sparse = SparseSum(program_, in[side]);
        if (sparse == nullptr || !program_.ShowsWholeRoot(in[1 - side])) continue;
        ops::Instruction put = *sparse;
        const TensorType table = TypeOf(at(in[side]).root);
        put.inputs.push_back(Reshape(in[1 - side], table.shape));
        return Reshape(Emit(std::move(put), {table}).front(), type.shape);
      }
      break;
    case kMultiply:
      if (first == 1.0) return in[1];
      if (second == 1.0) return in[0];
      break;
    case kDivide:
      if (second && IsFloat(type.dtype) && IsPowerOfTwo(*second)) {
        return Element(kMultiply, {in[0], Constant(Tensor::Scalar(type.dtype, 1 / *second))});
      }
      break;
    case kChain:
      if (first == 0.0) return in[0];
      if (first || (second && std::isfinite(*second))) return Element(kMultiply, in);
      break;
    case kSelect:
      if (first) return *first != 0 ? in[1] : in[2];
      if (const Ids* less = made_by(in[0], kLess); less != nullptr && type.dtype == kFloat32 &&
                                                   TypeOf(less->front()).dtype == kFloat32 &&
                                                   IsPlusZero(Uniform(in[2]))) {
        return Element(kPassIfGreater, {(*less)[1], (*less)[0], in[1]});
      }
      break;
    default:
      break;
  }
  return std::nullopt;
}

// f(concat(a, b)) is concat(f(a), f(b)), after which a slice or a sum may not need the whole at
// all. It also adds the gradients of several slices without touching the zeros around each.
std::optional<Id> ProgramBuilder::ApplyToPieces(const ops::Instruction& instruction,
                                                const TensorType& type) {
  const bool adds = instruction.form == Form::kElement && instruction.element_op() == kAdd;
  int axis = -1;
  Ints ends;
  bool has_zeros = false;
  for (const Id operand : instruction.inputs) {
    if (Uniform(operand)) continue;
    const Pieces* pieces = PiecesOf(operand);
    if (pieces == nullptr || (axis >= 0 && pieces->axis != axis)) return std::nullopt;
    // Pieces that are concatenations themselves would recurse without a bound.
    if (std::ranges::any_of(pieces->values, [&](Id piece) { return PiecesOf(piece); }))
      return std::nullopt;
    axis = pieces->axis;
    ends.insert(ends.end(), pieces->ends.begin(), pieces->ends.end());
    has_zeros |=
        std::ranges::any_of(pieces->values, [&](Id piece) { return Uniform(piece) == 0.0; });
  }
  if (axis < 0) return std::nullopt;
  const bool of_gradients = adds && has_zeros && PiecesOf(instruction.inputs[0]) != nullptr &&
                            PiecesOf(instruction.inputs[1]) != nullptr;
  SortDistinct(ends);
  if (!of_gradients && type.size() < kMinPieceElements * std::ssize(ends)) return std::nullopt;

  Ids results;
  int64_t start = 0;
  for (const int64_t end : ends) {
    ops::Instruction part = instruction;
    for (Id& operand : part.inputs) operand = Slice(operand, axis, start, end - start);
    if (of_gradients && (Uniform(part.inputs[0]) == 0.0 || Uniform(part.inputs[1]) == 0.0)) {
      results.push_back(part.inputs[Uniform(part.inputs[0]) == 0.0 ? 1 : 0]);
    } else {
      const TensorType part_type{type.dtype, TypeOf(part.inputs[0]).shape};
      results.push_back(Element(std::move(part), part_type));
    }
    start = end;
  }
  return Concat(results, axis);
}

Id ProgramBuilder::Element(ops::Instruction instruction, const TensorType& type) {
  for (Id& operand : instruction.inputs) operand = Broadcast(operand, type.shape);
  if (const std::optional<Id> known = ApplyIdentities(instruction, type)) return *known;
  if (const std::optional<Id> joined = ApplyToPieces(instruction, type)) return *joined;

  // Along an axis where every operand repeats, so does the result.
  Shape distinct = type.shape;
  for (size_t axis = 0; axis < distinct.size(); ++axis) {
    const auto repeats = [&](Id operand) { return at(operand).strides[axis] == 0; };
    if (std::ranges::all_of(instruction.inputs, repeats)) distinct[axis] = 1;
  }
  if (distinct != type.shape) {
    for (Id& operand : instruction.inputs) {
      operand = View(operand, distinct, at(operand).strides, at(operand).offset);
    }
  }
  const Ints order = CommonOrder(instruction.inputs);
  for (Id& operand : instruction.inputs) operand = Transpose(operand, order);
  const TensorType stored = {type.dtype, Permuted(distinct, order)};
  const bool stands_in = instruction.form == Form::kCast && instruction.code == ops::kStandIn;
  const Id result = stands_in ? AddLine(std::move(instruction), {stored}).front()
                              : FoldOrAddLine(std::move(instruction), {stored}).front();
  return Broadcast(Transpose(result, InversePermutation(order)), type.shape);
}

Id ProgramBuilder::Reduce(ReduceOp op, Id x, const Ints& axes) {
  TensorType type = TypeOf(x);
  for (const int64_t axis : axes) type.shape[axis] = 1;
  if (type.shape == TypeOf(x).shape) return x;

  constexpr ElementOp kCombine[] = {kAdd, kMultiply, kMaximum, kMinimum};
  const Pieces* pieces = PiecesOf(x);
  if (pieces != nullptr && type.shape[pieces->axis] == 1 &&
      TypeOf(x).size() >= kMinPieceElements * std::ssize(pieces->values) &&
      std::ranges::none_of(pieces->values, [&](Id piece) { return PiecesOf(piece); })) {
    Id total = Reduce(op, pieces->values.front(), axes);
    for (const Id piece : absl::MakeConstSpan(pieces->values).subspan(1)) {
      total = Element(kCombine[static_cast<int>(op)], {total, Reduce(op, piece, axes)});
    }
    return total;
  }

  // Slices would keep x from being summed as it is computed, which pays unless its rows are tiny. A
  // product is left to float64, where it does not overflow on the way.
  const int axis = static_cast<int>(axes.front());
  const int64_t terms = TypeOf(x).shape[axis];
  const bool in_passing = program_.FormOf(x) == Form::kElement && at(x).strides[axis] != 1;
  if (terms <= kMaxSlicedTerms && type.size() >= kMinPieceElements && !in_passing &&
      terms * type.size() == TypeOf(x).size() && op != ReduceOp::kProduct) {
    Id total = Slice(x, axis, 0, 1);
    for (int64_t term = 1; term < terms; ++term)
      total = Element(kCombine[static_cast<int>(op)], {total, Slice(x, axis, term, 1)});
    return total;
  }

  const Ints order = ops::MemoryOrder(at(x).strides);
  const Ints inverse = InversePermutation(order);
  ops::Instruction instruction{.form = Form::kReduce,
                               .inputs = {Transpose(x, order)},
                               .ints = Permuted(inverse, axes),
                               .code = static_cast<uint8_t>(op)};
  std::ranges::sort(instruction.ints);
  type.shape = Permuted(type.shape, order);
  return Transpose(FoldOrAddLine(std::move(instruction), {type}).front(), inverse);
}

}  // namespace flatgrad::runtime
