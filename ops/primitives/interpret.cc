#include "ops/primitives/interpret.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/memory.h"
#include "base/refusal.h"
#include "ops/primitives/primitive.h"
#include "ops/primitives/scalar_maths.h"

namespace flatgrad::runtime {
namespace {

using kernels::ReduceOp;
using ops::Form;
using ops::Instruction;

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

Tensor FloatElements(kernels::ElementOp op, absl::Span<const Tensor> inputs,
                     const TensorType& type) {
  Tensor operands[3];
  for (size_t i = 0; i < 3; ++i) {
    operands[i] = i < inputs.size() ? Broadcast(inputs[i].Cast(kFloat64), type.shape) : operands[0];
  }
  Tensor result = Tensor::Uninitialized({kFloat64, type.shape});
  for (int64_t i = 0, count = result.size(); i < count; ++i) {
    result.mutable_data<double>()[i] =
        ApplyToScalars(op, type.dtype, operands[0].data<double>()[i], operands[1].data<double>()[i],
                       operands[2].data<double>()[i]);
  }
  return result.Cast(type.dtype);
}

// Integer arithmetic has one right answer, so the table's loop serves, on one padded row.
Tensor IntegerElements(kernels::ElementOp op, absl::Span<const Tensor> inputs,
                       const TensorType& type) {
  const int64_t count = type.size();
  const int64_t padded = RoundUp(count, kernels::ColumnMultiple());
  Tensor result = Tensor::Uninitialized({type.dtype, {padded}});
  Tensor rows[3];
  kernels::Tile tiles[3] = {};
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor operand = Broadcast(inputs[i], type.shape);
    const int bytes = SizeOf(operand.dtype());
    rows[i] = Tensor::Uninitialized({operand.dtype(), {padded}});
    tiles[i].data = rows[i].mutable_data();
    std::memcpy(tiles[i].data, operand.data(), operand.bytes());
    for (int64_t j = count; j < padded; ++j)
      std::memcpy(tiles[i].data + j * bytes, operand.data(), bytes);
  }
  kernels::FindElementLoop(op, inputs.back().dtype())({result.mutable_data(), 0}, tiles[0],
                                                      tiles[1], tiles[2], 1, padded);
  return result.Rows(0, count).Reshaped(type.shape);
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

void RunKernel(const Instruction& instruction, absl::Span<const Tensor> inputs,
               std::vector<Tensor>& outputs) {
  ops::KernelSpec spec{.wanted = std::vector<bool>(outputs.size(), true),
                       .attrs = instruction.attrs,
                       .primitive = instruction.primitive};
  std::vector<const std::byte*> from;
  std::vector<std::byte*> to;
  for (const Tensor& input : inputs) {
    spec.inputs.push_back({input.dtype(), input.shape(), DenseStrides(input.shape())});
    from.push_back(input.data());
  }
  for (Tensor& output : outputs) {
    spec.outputs.push_back(output.type());
    to.push_back(output.mutable_data());
  }
  const ops::Kernel kernel = instruction.primitive->make_kernel(spec);
  const std::shared_ptr<std::byte> shared = AllocateAligned(kernel.scratch_bytes);
  const std::shared_ptr<std::byte> own = AllocateAligned(kernel.thread_scratch_bytes);
  kernel.run(
      {from.data(), to.data(), shared.get(), kernels::Workers(1, own.get(), 0), nullptr, {}});
}

Tensor InterpretBuiltin(const Instruction& instruction, absl::Span<const Tensor> inputs,
                        const TensorType& type) {
  const Tensor& x = inputs.front();
  const Ints& ints = instruction.ints;
  Ints strides = DenseStrides(x.shape());
  switch (instruction.form) {
    case Form::kElement:
      return IsFloat(inputs.back().dtype())
                 ? FloatElements(instruction.element_op(), inputs, type)
                 : IntegerElements(instruction.element_op(), inputs, type);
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

Ints BroadcastStrides(IntSpan shape, IntSpan strides, IntSpan to) {
  Ints result(to.size());
  const size_t lead = to.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) result[lead + axis] = strides[axis];
  }
  return result;
}

Tensor GatherStrided(const Tensor& source, const Shape& shape, IntSpan strides, int64_t offset) {
  Tensor result = Tensor::Uninitialized({source.dtype(), shape});
  const int bytes = SizeOf(source.dtype());
  ForEachOffset(shape, strides, offset, [&](int64_t to, int64_t from) {
    std::memcpy(result.mutable_data() + to * bytes, source.data() + from * bytes, bytes);
  });
  return result;
}

std::vector<Tensor> Interpret(const Instruction& instruction, absl::Span<const Tensor> inputs,
                              absl::Span<const TensorType> results) {
  const bool empty =
      std::ranges::all_of(results, [](const auto& type) { return type.size() == 0; });
  if (!empty && instruction.form != Form::kKernel) {
    return {InterpretBuiltin(instruction, inputs, results.front())};
  }
  std::vector<Tensor> outputs;
  for (const TensorType& type : results) outputs.push_back(Tensor::Zeros(type));
  if (empty) return outputs;
  if (instruction.primitive->reference != nullptr) {
    instruction.primitive->reference(inputs, instruction.attrs, absl::MakeSpan(outputs));
  } else {
    RunKernel(instruction, inputs, outputs);
  }
  return outputs;
}

}  // namespace flatgrad::runtime
