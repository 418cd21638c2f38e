// Splits a loop over the caller's team of threads (base/team.h).
//
// Results must have the same bits for any number of threads. So wherever the parts of a loop round
// differently from the whole (partial sums), their number and bounds depend on shapes alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace flatgrad::kernels {

// As `epilogue_parts`: too many to keep sums for, so the kernel is given no epilogue that has any.
inline constexpr int64_t kAnyParts = int64_t{1} << 60;

// What a kernel asks of its caller.
struct Needs {
  int64_t scratch_bytes = 0;         // Shared by all threads during one call.
  int64_t thread_scratch_bytes = 0;  // For each body of Workers::For.
  int64_t epilogue_parts = 0;        // If not 0, it hands output 0 to an epilogue.
  bool splits = false;               // Whether it spreads its work over the workers.
  int outputs = 0;  // So many of the first outputs have a buffer even if nobody reads them.
};

class Workers {
 public:
  // `scratch` holds `scratch_bytes`, a multiple of 64, for each member of the caller's team, or for
  // `threads` if it is in none. With `threads` = 1 everything runs on the calling thread, which
  // then uses the first block.
  Workers(int threads, std::byte* scratch, int64_t scratch_bytes)
      : threads_(threads), scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  // How many take part in a loop. A step that is too small for the whole team gets fewer.
  int threads() const { return threads_; }

  // Calls body(part, scratch) for each part in [0, parts), and returns when all are done. `scratch`
  // is 64-byte aligned and the body's own until it returns. A body must not call For. Each thread
  // starts on its own contiguous share, the same on every call so that data stays in its cache, and
  // then helps the others. A refusal in a body reaches the caller. A split costs a few moves of a
  // cache line, and allocates nothing once warm.
  void For(int64_t parts, absl::FunctionRef<void(int64_t part, std::byte* scratch)> body) const;

  // The same over [0, count) in ranges of `grain`.
  void ForRanges(
      int64_t count, int64_t grain,
      absl::FunctionRef<void(int64_t begin, int64_t end, std::byte* scratch)> body) const;

  // Workers that stay on this thread, for use inside a body.
  Workers Serial(std::byte* scratch) const { return {1, scratch, scratch_bytes_}; }

 private:
  int threads_;
  std::byte* scratch_;
  int64_t scratch_bytes_;
};

}  // namespace flatgrad::kernels
