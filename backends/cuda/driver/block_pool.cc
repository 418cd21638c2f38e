#include "backends/cuda/driver/block_pool.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/memory.h"

namespace flatgrad::cuda {
namespace {

// Sixteen sizes to each doubling, so that sizes which keep changing still meet old blocks.
int64_t SizeClass(int64_t bytes) {
  const auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)) / 16);
  return RoundUp(std::max<int64_t>(bytes, 1), std::clamp<int64_t>(step, 256, 16 << 20));
}

}  // namespace

std::shared_ptr<std::byte> BlockPool::Take(int64_t bytes) {
  bytes = SizeClass(bytes);
  std::byte* block = TakeIdle(bytes);
  if (block == nullptr) block = source_.take(bytes);
  if (block == nullptr) {
    FreeIdle();
    block = source_.take(bytes);
  }
  if (block == nullptr) return nullptr;
  return {block, [this, bytes](std::byte* given) { Keep(bytes, given); }};
}

std::byte* BlockPool::TakeIdle(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!settled_.contains(bytes)) {
    if (!unsettled_.contains(bytes)) return nullptr;
    source_.settle();
    settled_.merge(unsettled_);
  }
  idle_bytes_ -= bytes;

  return settled_.extract(settled_.find(bytes)).mapped();
}

void BlockPool::Keep(int64_t bytes, std::byte* block) {
  std::unique_lock lock(mutex_);
  if (idle_bytes_ + bytes > most_idle_bytes_) {
    lock.unlock();
    return source_.give(block);
  }
  idle_bytes_ += bytes;
  unsettled_.emplace(bytes, block);
}

void BlockPool::FreeIdle() {
  const std::lock_guard lock(mutex_);
  settled_.merge(unsettled_);
  for (const auto& [bytes, block] : std::exchange(settled_, {})) source_.give(block);
  idle_bytes_ = 0;
}

}  // namespace flatgrad::cuda
