#include "flatgrad/graph/refusal.h"

#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "absl/strings/escaping.h"

namespace flatgrad {

void RefuseWith(absl::StatusCode code, absl::string_view message) {
  throw Refusal{absl::Status(code, message)};
}

void OrRefuse(const absl::Status& status) {
  if (!status.ok()) throw Refusal{status};
}

absl::Status GuardedStatus(absl::FunctionRef<void()> work) {
  try {
    work();
    return absl::OkStatus();
  } catch (const Refusal& refusal) {
    return refusal.status;
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory");
  } catch (const std::length_error&) {
    return absl::ResourceExhaustedError("out of memory");
  }
}

absl::Status Within(absl::string_view where, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(where, ": ", status.message())};
}

std::string Quoted(absl::string_view name) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(name), "\"");
}

void AbortOnBrokenInvariant(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "flatgrad: internal error at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace flatgrad
