#include "base/spare_blocks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/base/config.h"
#include "absl/cleanup/cleanup.h"

namespace flatgrad {
namespace {

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
constexpr int64_t kLeastBytes = INT64_MAX;  // It watches only the ends of malloc's blocks.
#else
constexpr int64_t kLeastBytes = int64_t{1} << 17;  // malloc itself reuses smaller ones.
#endif
// What is kept adds to the peak. A single block may be larger.
constexpr int64_t kMostKeptBytes = int64_t{16} << 20;

thread_local SpareBlocks* serving = nullptr;

// The whole pages among these bytes go back to the system.
void ReleasePages(std::byte* start, size_t bytes) {
  const size_t page = getpagesize();
  const size_t lead = -reinterpret_cast<uintptr_t>(start) % page;
  if (bytes >= lead + page) madvise(start + lead, (bytes - lead) / page * page, MADV_DONTNEED);
}

}  // namespace

SpareBlocks::~SpareBlocks() {
  for (size_t index = 0; index < count_; ++index) std::free(blocks_[index].start);
}

void SpareBlocks::During(absl::FunctionRef<void()> work) {
  const absl::Cleanup restore = [outer = std::exchange(serving, this)] { serving = outer; };
  work();
}

void* SpareBlocks::Take(int64_t bytes) {
  if (bytes < kLeastBytes || serving == nullptr) return nullptr;
  Block* const end = serving->blocks_ + serving->count_;
  Block* best = nullptr;
  for (Block* block = serving->blocks_; block != end; ++block) {
    // A float that is packed in 16 bits takes half.
    if (block->bytes < bytes || block->bytes > 2 * bytes) continue;
    if (best == nullptr || block->bytes < best->bytes) best = block;
  }
  if (best == nullptr) return nullptr;
  const Block taken = *best;
  std::copy(best + 1, end, best);
  --serving->count_;
  ReleasePages(static_cast<std::byte*>(taken.start) + bytes, taken.bytes - bytes);
  return taken.start;
}

void SpareBlocks::KeepOrFree(void* block, int64_t bytes) {
  if (bytes < kLeastBytes || serving == nullptr) return std::free(block);
  Block* const blocks = serving->blocks_;
  size_t& count = serving->count_;
  int64_t kept = bytes;
  for (size_t index = 0; index < count; ++index) kept += blocks[index].bytes;
  for (; count > 0 && (count == kMostBlocks || kept > kMostKeptBytes); --count) {
    kept -= blocks[0].bytes;
    std::free(blocks[0].start);
    std::copy(blocks + 1, blocks + count, blocks);
  }
  blocks[count++] = {block, bytes};
}

}  // namespace flatgrad
