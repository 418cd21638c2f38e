// What ops expand into, and who receives it. Internal.
#pragma once

#include <optional>

#include "graph/tensor.h"
#include "ops/primitives/element_op.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {

using Id = int32_t;  // A value that an emitter holds.
using Ids = absl::InlinedVector<Id, 4>;

enum class Form : uint8_t {
  kInput,      // ints = {which fed tensor}.
  kConstant,   // ints = {which stored tensor}.
  kElement,    // code = ElementOp. Operands broadcast.
  kCast,       // To the result's dtype. To the same dtype it is a dense copy.
  kReduce,     // code = ReduceOp, ints = the axes, ascending; they stay with size 1.
  kReshape,    // To the result's shape.
  kBroadcast,  // To the result's shape.
  kTranspose,  // ints = the permutation.
  kSlice,      // ints = {axis, start, step}; the count is in the result's shape.
  kConcat,     // ints = {axis}.
  kPrimitive,  // The only form with several results.
};

// The code of a cast whose 16-bit result stands in for its operand. An emitter must not merge that
// with a constant that happens to round alike.
inline constexpr uint8_t kStandIn = 1;

struct Instruction {
  Form form;
  Ids inputs;
  Ints ints;
  uint8_t code = 0;
  std::shared_ptr<const Primitive> primitive;

  ElementOp element_op() const { return static_cast<ElementOp>(code); }
  ReduceOp reduce_op() const { return static_cast<ReduceOp>(code); }
  bool operator==(const Instruction& other) const;
};

// The compiler records instructions and the reference evaluator runs them at once.
class Emitter {
 public:
  virtual ~Emitter() = default;

  virtual Ids Emit(Instruction instruction, absl::Span<const TensorType> results) = 0;
  virtual Id Constant(Tensor value) = 0;
  virtual const TensorType& TypeOf(Id value) const = 0;  // The reference stays valid.
  virtual Tensor Read(Id value) = 0;

  // See the hints of Expr, and Op::fast.
  virtual bool IsConstant(Id /*value*/) const { return false; }
  virtual std::optional<double> Uniform(Id /*value*/) const { return std::nullopt; }
  virtual std::optional<Ints> Transposed(Id /*value*/) const { return std::nullopt; }
  virtual bool WantsFused() const { return false; }
  virtual bool Supports(const Primitive& /*fused*/, DType /*dtype*/) const { return false; }

  // Bounds the loops that run while ops expand; null for none.
  virtual const RunControl* control() const { return nullptr; }
};

}  // namespace flatgrad::ops
