// Runs a test's body on 1, 2, 3 and 8 threads, however many cores there are.
#pragma once

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_arena.h>

#include "backends/cpu/kernels/workers.h"
#include "base/memory.h"
#include "gtest/gtest.h"

namespace flatgrad::kernels {

inline void ForEachThreadCount(int64_t scratch_bytes,
                               absl::FunctionRef<void(const Workers&)> body) {
  for (const int threads : {1, 2, 3, 8}) {
    SCOPED_TRACE(testing::Message() << threads << " threads");
    const tbb::global_control allowed(tbb::global_control::max_allowed_parallelism, threads);
    const auto scratch = AllocateAligned(threads * scratch_bytes);
    tbb::task_arena(threads).execute([&] { body(Workers(threads, scratch.get(), scratch_bytes)); });
  }
}

}  // namespace flatgrad::kernels
