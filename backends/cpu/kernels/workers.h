// Splits a loop over the threads of the caller's oneTBB arena.
//
// Results must have the same bits for any number of threads. So wherever the parts of a loop round
// differently from the whole (partial sums), their number and bounds depend on shapes alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace flatgrad::kernels {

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
  // `scratch` holds `scratch_bytes`, a multiple of 64, for each of the arena's thread slots. With
  // `threads` = 1 everything runs on the calling thread, which then uses the first block.
  Workers(int threads, std::byte* scratch, int64_t scratch_bytes)
      : threads_(threads), scratch_(scratch), scratch_bytes_(scratch_bytes) {}

  int threads() const { return threads_; }

  // Calls body(part, scratch) for each part in [0, parts), and returns when all are done. `scratch`
  // is 64-byte aligned and the body's own until it returns. A body must not call For. Each thread
  // starts on its own contiguous share, the same on every call so that data stays in its cache, and
  // then helps the others. A refusal in a body reaches the caller. A split costs about 1 us, and
  // allocates nothing once warm.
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
