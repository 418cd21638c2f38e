#include "ops/primitives/interpret.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/refusal.h"
#include "ops/primitives/strides.h"

namespace flatgrad::ops {
namespace {

// Calls visit(i, offset) for the elements of `shape` in row-major order.
template <typename Visit>
void ForEachOffset(IntSpan shape, IntSpan strides, int64_t offset, Visit visit) {
  Ints index(shape.size());
  const int64_t count = ElementCount(shape);
  for (int64_t i = 0; i < count; ++i) {
    visit(i, offset);
    for (size_t axis = shape.size(); axis-- > 0;) {
      offset += strides[axis];
      if (++index[axis] < shape[axis]) break;
      offset -= strides[axis] * shape[axis];
      index[axis] = 0;
    }
  }
}

Tensor Broadcast(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  return GatherStrided(x, shape, BroadcastStrides(x.shape(), DenseStrides(x.shape()), shape), 0);
}

// Works in T, which is double for floats, and int64_t for all else.
template <typename T>
Tensor Elements(ElementOp op, absl::Span<const Tensor> inputs, const TensorType& type) {
  constexpr DType kWide = std::is_same_v<T, double> ? kFloat64 : kInt64;
  Tensor operands[3];
  for (size_t i = 0; i < 3; ++i) {
    operands[i] = i < inputs.size() ? Broadcast(inputs[i].Cast(kWide), type.shape) : operands[0];
  }
  Tensor result = Tensor::Uninitialized({kWide, type.shape});
  for (int64_t i = 0, count = result.size(); i < count; ++i) {
    result.mutable_data<T>()[i] =
        ApplyToScalars(op, inputs.back().dtype(), operands[0].data<T>()[i],
                       operands[1].data<T>()[i], operands[2].data<T>()[i]);
  }
  return result.Cast(type.dtype);
}

template <typename T, typename Wrapping = T>
Tensor Reduce(ReduceOp op, const Tensor& x, const Shape& shape) {
  Tensor result = Tensor::Uninitialized({x.dtype(), shape});
  std::vector<bool> started(result.size());
  const Ints strides = BroadcastStrides(shape, DenseStrides(shape), x.shape());
  ForEachOffset(x.shape(), strides, 0, [&](int64_t from, int64_t to) {
    const T value = x.data<T>()[from];
    T& total = result.mutable_data<T>()[to];
    if (!started[to]) {
      total = value;
      started[to] = true;
    } else if (op == ReduceOp::kSum) {
      total = static_cast<Wrapping>(total) + static_cast<Wrapping>(value);
    } else if (op == ReduceOp::kProduct) {
      total = static_cast<Wrapping>(total) * static_cast<Wrapping>(value);
    } else if (std::isnan(value) || (op == ReduceOp::kMaximum ? value > total : value < total)) {
      total = value;
    }
  });
  return result;
}

Tensor Concat(absl::Span<const Tensor> pieces, int64_t axis, const TensorType& type) {
  Tensor result = Tensor::Uninitialized(type);
  const int64_t rows = ElementCount(IntSpan(type.shape).first(axis));
  std::byte* to = result.mutable_data();
  for (int64_t row = 0; row < rows; ++row) {
    for (const Tensor& piece : pieces) {
      const int64_t bytes = piece.bytes() / rows;
      to = std::copy_n(piece.data() + row * bytes, bytes, to);
    }
  }
  return result;
}

Tensor InterpretBuiltin(const Instruction& instruction, absl::Span<const Tensor> inputs,
                        const TensorType& type) {
  const Tensor& x = inputs.front();
  const Ints& ints = instruction.ints;
  Ints strides = DenseStrides(x.shape());
  switch (instruction.form) {
    case Form::kElement:
      return IsFloat(inputs.back().dtype())
                 ? Elements<double>(instruction.element_op(), inputs, type)
                 : Elements<int64_t>(instruction.element_op(), inputs, type);
    case Form::kCast:
      return x.Cast(type.dtype);
    case Form::kReduce:
      if (x.dtype() == kInt64)
        return Reduce<int64_t, uint64_t>(instruction.reduce_op(), x, type.shape);
      if (x.dtype() == kUInt64) return Reduce<uint64_t>(instruction.reduce_op(), x, type.shape);
      return Reduce<double>(instruction.reduce_op(), x.Cast(kFloat64), type.shape).Cast(type.dtype);
    case Form::kReshape:
      return x.Reshaped(type.shape);
    case Form::kBroadcast:
      return Broadcast(x, type.shape);
    case Form::kTranspose:
      return GatherStrided(x, type.shape, Permuted(strides, ints), 0);
    case Form::kSlice: {
      const int64_t offset = ints[1] * strides[ints[0]];
      strides[ints[0]] *= ints[2];
      return GatherStrided(x, type.shape, strides, offset);
    }
    default:
      FLATGRAD_CHECK(instruction.form == Form::kConcat);
      return Concat(inputs, ints[0], type);
  }
}

}  // namespace

Tensor GatherStrided(const Tensor& source, const Shape& shape, IntSpan strides, int64_t offset) {
  Tensor result = Tensor::Uninitialized({source.dtype(), shape});
  const int bytes = SizeOf(source.dtype());
  ForEachOffset(shape, strides, offset, [&](int64_t to, int64_t from) {
    std::memcpy(result.mutable_data() + to * bytes, source.data() + from * bytes, bytes);
  });
  return result;
}

void InterpretInto(const Instruction& instruction, absl::Span<const Tensor> inputs,
                   absl::Span<Tensor> outputs, const RunControl& control) {
  if (instruction.form != Form::kPrimitive) {
    const Tensor result = InterpretBuiltin(instruction, inputs, outputs[0].type());
    std::copy_n(result.data(), result.bytes(), outputs[0].mutable_data());
    return;
  }
  std::vector<const std::byte*> from;
  std::vector<std::byte*> to;
  for (const Tensor& input : inputs) from.push_back(input.data());
  for (Tensor& output : outputs) to.push_back(output.mutable_data());
  instruction.primitive->Reference(
      {{from.data(), to.data()}, TypesOf(inputs), TypesOf(outputs), control});
}

std::vector<Tensor> Interpret(const Instruction& instruction, absl::Span<const Tensor> inputs,
                              TypeSpan results) {
  const bool empty =
      std::ranges::all_of(results, [](const auto& type) { return type.size() == 0; });
  if (!empty && instruction.form != Form::kPrimitive) {
    return {InterpretBuiltin(instruction, inputs, results.front())};
  }
  std::vector<Tensor> outputs;
  for (const TensorType& type : results) outputs.push_back(Tensor::Uninitialized(type));
  if (!empty) InterpretInto(instruction, inputs, absl::MakeSpan(outputs), {});
  return outputs;
}

}  // namespace flatgrad::ops
