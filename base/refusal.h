// How bad input travels inside the library. Internal.
//
// Deep code (a shape rule, a reader, a kernel) calls Refuse or Require, which unwind to the nearest
// Guarded. Every entry point wraps its work in Guarded, so callers only ever see an absl::Status.
#pragma once

#include <string>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace flatgrad {

struct Refusal {
  absl::Status status;
};

[[noreturn]] void RefuseWith(absl::StatusCode code, absl::string_view message);

// Refuses with INVALID_ARGUMENT and the pieces joined as by absl::StrCat.
template <typename... Pieces>
[[noreturn]] [[gnu::cold]] void Refuse(const Pieces&... pieces) {
  RefuseWith(absl::StatusCode::kInvalidArgument, absl::StrCat(pieces...));
}

// The pieces are evaluated either way: on a hot path, write `if (...) Refuse(...)`.
template <typename... Pieces>
void Require(bool condition, const Pieces&... pieces) {
  if (!condition) Refuse(pieces...);
}

// Turn a Status back into a refusal.
void OrRefuse(const absl::Status& status);
template <typename T>
T OrRefuse(absl::StatusOr<T> result) {
  OrRefuse(result.status());
  return *std::move(result);
}

// Runs `work`, and returns its refusal or its failure to allocate.
absl::Status GuardedStatus(absl::FunctionRef<void()> work);

// The same, as a Status for work that returns nothing and a StatusOr otherwise.
template <typename Work, typename Result = std::invoke_result_t<Work>>
auto Guarded(Work&& work) {
  if constexpr (std::is_void_v<Result>) {
    return GuardedStatus(work);
  } else {
    absl::StatusOr<Result> result;
    const absl::Status status = GuardedStatus([&] { result = work(); });
    if (!status.ok()) result = status;
    return result;
  }
}

// `status` with "where: " before its message.
absl::Status Within(absl::string_view where, const absl::Status& status);

// A user's name in quotes, with control characters escaped, for a message.
std::string Quoted(absl::string_view name);

[[noreturn]] void AbortOnBrokenInvariant(const char* condition, const char* file, int line);

}  // namespace flatgrad

// For our own invariants only; no input may make it fail.
#define FLATGRAD_CHECK(condition) \
  ((condition) ? void() : ::flatgrad::AbortOnBrokenInvariant(#condition, __FILE__, __LINE__))
