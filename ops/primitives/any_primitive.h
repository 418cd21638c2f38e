// For the tables in which back ends keep a function for each kind of primitive. Internal.
#pragma once

#include <functional>

#include "ops/primitives/primitive.h"

namespace flatgrad::ops {

// The same function, of a Primitive that holds a P. Null stays null.
template <typename Result, typename P, typename... Rest>
std::function<Result(const Primitive&, Rest...)> ForAnyPrimitive(Result (*typed)(const P&,
                                                                                 Rest...)) {
  if (typed == nullptr) return nullptr;
  return [typed](const Primitive& any, Rest... rest) { return typed(any.as<P>(), rest...); };
}

}  // namespace flatgrad::ops
