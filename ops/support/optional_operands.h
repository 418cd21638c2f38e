// Lets a primitive have operands that may be left out, which Emit itself does not take.
#pragma once

#include <utility>

#include "ops/language/emit.h"
#include "ops/primitives/primitive.h"

namespace flatgrad::ops {

// Emits the operands that are there, and notes their places in the attribute "places".
inline Exprs EmitWithGaps(const Primitive& primitive, ExprSpan inputs,
                          absl::Span<const TensorType> outputs, Attrs attrs) {
  Exprs present;
  Ints places;
  for (const Expr input : inputs) {
    places.push_back(input ? std::ssize(present) : -1);
    if (input) present.push_back(input);
  }
  attrs.Set("places", places);
  return Emit(primitive, present, outputs, std::move(attrs));
}

// Finds the operands of EmitWithGaps by the positions that they had there.
class OperandPlaces {
 public:
  explicit OperandPlaces(const Attrs& attrs) : places_(attrs.at("places").AsInts()) {}

  // Null for one that was left out.
  template <typename T = float>
  const T* Find(const KernelCall& call, int position) const {
    return places_[position] < 0 ? nullptr : call.input<T>(static_cast<int>(places_[position]));
  }

 private:
  Ints places_;
};

}  // namespace flatgrad::ops
