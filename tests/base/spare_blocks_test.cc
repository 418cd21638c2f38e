#include "base/spare_blocks.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "absl/base/config.h"
#include "base/memory.h"

namespace flatgrad {
namespace {

TEST(SpareBlocks, ServeOnlyBlocksThatFitAndNeverOneInUse) {
  constexpr int64_t kBytes = 1 << 20;
  SpareBlocks().During([&] {
    const void* freed = AllocateAligned(kBytes).get();
    const auto larger = AllocateAligned(kBytes + 1);
    const auto half = AllocateAligned(kBytes / 2);
#ifndef ABSL_HAVE_ADDRESS_SANITIZER
    EXPECT_EQ(half.get(), freed);
#endif
    EXPECT_NE(larger.get(), freed);
    std::fill_n(half.get(), kBytes / 2, std::byte{7});
    for (int64_t block = 0; block < 100; ++block) {
      const int64_t bytes = kBytes / 4 + block * 5000;
      std::fill_n(AllocateAligned(bytes).get(), bytes, std::byte{1});
    }
    EXPECT_EQ(std::count(half.get(), half.get() + kBytes / 2, std::byte{7}), kBytes / 2);
  });
}

}  // namespace
}  // namespace flatgrad
