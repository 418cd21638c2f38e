#include "backends/cpu/kernels/workers.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <vector>

#include "base/refusal.h"
#include "gtest/gtest.h"
#include "tests/backends/cpu/kernels/threads.h"

namespace flatgrad::kernels {
namespace {

TEST(Workers, RunEveryPartOnceWithScratchOfItsOwn) {
  ForEachThreadCount(64, [](const Workers& workers) {
    for (const int parts : {0, 1, 2, 7, 100}) {
      std::vector<std::atomic<int>> runs(parts);
      workers.For(parts, [&](int64_t part, std::byte* scratch) {
        EXPECT_EQ(reinterpret_cast<uintptr_t>(scratch) % 64, 0U);
        std::memset(scratch, static_cast<int>(part), 64);
        std::this_thread::yield();
        EXPECT_EQ(std::count(scratch, scratch + 64, static_cast<std::byte>(part)), 64);
        ++runs[part];
      });
      EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), parts);
    }
  });
}

TEST(Workers, RangesHaveTheSameBoundsOnAnyNumberOfThreads) {
  ForEachThreadCount(0, [](const Workers& workers) {
    std::vector<int64_t> ends(4);
    workers.ForRanges(35, 10, [&](int64_t begin, int64_t end, std::byte*) {
      EXPECT_EQ(begin % 10, 0);
      ends.at(begin / 10) += end;
    });
    EXPECT_EQ(ends, (std::vector<int64_t>{10, 20, 30, 35}));
  });
}

TEST(Workers, ARefusalReachesTheCallerAndLeavesThemUsable) {
  ForEachThreadCount(0, [](const Workers& workers) {
    for (const int bad : {0, 19, 39}) {
      const absl::Status status = Guarded([&] {
        workers.For(40, [&](int64_t part, std::byte*) { Require(part != bad, "part ", part); });
      });
      EXPECT_EQ(status.message(), absl::StrCat("part ", bad));
    }
    std::atomic<int> runs = 0;
    workers.For(40, [&](int64_t, std::byte*) { ++runs; });
    EXPECT_EQ(runs, 40);
  });
}

TEST(Workers, SerialOnesStayOnTheThreadAndScratchOfTheirBody) {
  ForEachThreadCount(64, [](const Workers& workers) {
    workers.For(8, [&](int64_t, std::byte* outer) {
      const std::thread::id thread = std::this_thread::get_id();
      workers.Serial(outer).For(3, [&](int64_t, std::byte* inner) {
        EXPECT_EQ(inner, outer);
        EXPECT_EQ(std::this_thread::get_id(), thread);
      });
    });
  });
}

}  // namespace
}  // namespace flatgrad::kernels
