// Looks back from floats in a program to the bytes that they were made of, so that a back end can
// work on those. It reads lines and not nodes, so it sees through views, functions and partners.
// Internal.
#pragma once

#include <optional>

#include "runtime/compile/program_builder.h"

namespace flatgrad::runtime {

// (bytes - zero) * scale. All three have the shape of the floats, and `zero` the dtype of `bytes`.
struct Dequantized {
  Id bytes;
  Id zero;
  Id scale;
};

// For a float32 value.
std::optional<Dequantized> FindDequantized(ProgramBuilder& builder, Id value);
// The floats again. `zero` and `scale` broadcast to `bytes`.
Id Dequantize(ProgramBuilder& builder, const Dequantized& parts);

// Looks into `other` as `view` looks into its root, whose shape `other` has. The first gives
// nothing where no strides can do that, and the second then makes a copy.
std::optional<Id> ViewAlike(ProgramBuilder& builder, Id view, Id other);
Id ViewOrCopyAlike(ProgramBuilder& builder, Id view, Id other);

// The elements along one axis, or with no axis the one element, if the value repeats them along
// all the others.
std::optional<Id> Repeated(ProgramBuilder& builder, Id value, std::optional<size_t> axis = {});

Id Cast(ProgramBuilder& builder, Id value, DType dtype);
// A number in every place of a shape.
Id Full(ProgramBuilder& builder, const TensorType& type, double number);

}  // namespace flatgrad::runtime
