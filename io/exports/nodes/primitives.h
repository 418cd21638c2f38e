// The primitives of ops/primitives/ as ONNX nodes, one rule for each. Internal.
#pragma once

#include "io/exports/nodes/sizes.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::exporting {

// One use of a primitive, in all trials.
struct Use {
  Value operator[](size_t index) const { return operands[index]; }
  const Dims& result() const { return results[0]; }
  Value AsResult(Value x) const { return sizes.Reshaped(x, result()); }

  // An entry of Parameters(), or one of a list there.
  Size Parameter(const char* name, size_t index = 0) const;
  int64_t Fixed(const char* name, size_t index = 0) const { return Parameter(name, index).Fixed(); }

  Builder& builder;
  Sizes& sizes;
  std::vector<const ops::Primitive*> by_trial;
  Values operands;
  std::vector<Dims> shapes;  // Of the operands.
  std::vector<Dims> results;
  DType dtype;  // Of the first result.
};

// Refuses (refusal.h) a primitive that has no rule.
Values WritePrimitive(const Use& use);

// The table, [..., size, ...] along `axis`, with each update put or added at its index. The indices
// broadcast to the updates.
Value Scatter(Value table, Value indices, Value updates, int64_t axis,
              const char* reduction = "add");

// In gamma.cc. Nothing for a special function that it lacks.
Value WriteGamma(const Use& use);

// The rules of windows.cc.
Value WriteConvolution(const Use& use);
Value WriteByteConvolution(const Use& use);
Value WriteFold(const Use& use);
Values WritePooling(const Use& use);

}  // namespace flatgrad::exporting
