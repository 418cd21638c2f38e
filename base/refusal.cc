#include "base/refusal.h"

#include <cstdio>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "base/free_memory.h"

namespace flatgrad {
namespace {

// If there is no memory even for the message, a caller further out gives it, once more is freed.
absl::Status Shortage(std::optional<int64_t> bytes) {
  return absl::ResourceExhaustedError(DescribeShortage(bytes));
}

}  // namespace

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
  } catch (const OutOfMemory& shortage) {
    return Shortage(shortage.bytes);
  } catch (const std::bad_alloc&) {
    return Shortage(std::nullopt);
  } catch (const std::length_error&) {
    return Shortage(std::nullopt);
  } catch (const std::runtime_error& error) {
    if (!absl::StrContains(error.what(), "pthread_create")) throw;  // So oneTBB words it.
    return absl::ResourceExhaustedError(
        "cannot start another thread: its stack needs 4 MiB of memory, or there are too many "
        "processes. Use fewer threads.");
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
