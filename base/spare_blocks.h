// A weight is freed as the next one is about to be packed. Handing its pages straight on saves the
// system from taking them back and clearing new ones, a quarter of the time to a first result.
// Internal.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace flatgrad {

// One thread at a time. It frees what it still has when it ends.
class SpareBlocks {
 public:
  SpareBlocks() = default;
  SpareBlocks(const SpareBlocks&) = delete;
  SpareBlocks& operator=(const SpareBlocks&) = delete;
  ~SpareBlocks();

  // Meanwhile the large blocks of AllocateAligned (memory.h) that this thread frees stay here, up
  // to a bound, and serve its next ones.
  void During(absl::FunctionRef<void()> work);

  // For AllocateAligned. Take gives null if there is no such block, and Keep owns one from malloc.
  static void* Take(int64_t bytes);
  static void KeepOrFree(void* block, int64_t bytes);

 private:
  struct Block {
    void* start;
    int64_t bytes;
  };
  static constexpr size_t kMostBlocks = 32;

  Block blocks_[kMostBlocks];  // The oldest first.
  size_t count_ = 0;
};

}  // namespace flatgrad
