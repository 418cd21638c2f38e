// The plain structs of c_api.h, which C programs and plugins fill in, as their C++ twins. Internal;
// a misfit is refused (refusal.h).
#pragma once

#include "base/refusal.h"
#include "flatgrad/c_api.h"
#include "flatgrad/custom_op.h"

// NOLINTNEXTLINE(readability-identifier-naming)
struct flatgrad_cancellation : flatgrad::Cancellation {};

namespace flatgrad::api {

// Refuses a null pointer, which it calls `what`.
template <typename T>
T* NonNull(T* pointer, absl::string_view what) {
  if (pointer == nullptr) Refuse(what, " is a null pointer.");
  return pointer;
}

// The arrays are borrowed, and all else is copied.
Arrays FromC(const flatgrad_array* list);
DataFrame FromC(const flatgrad_column* list);
Options FromC(const flatgrad_option* list);

// `owner` lives as long as the op's functions.
CustomOp FromC(const flatgrad_op& op, std::shared_ptr<const void> owner = nullptr);

}  // namespace flatgrad::api
