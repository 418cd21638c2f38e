#include "base/memory.h"

#include <algorithm>
#include <cstdlib>

#include "base/free_memory.h"
#include "base/os.h"
#include "base/refusal.h"
#include "base/spare_blocks.h"

namespace flatgrad {

std::shared_ptr<std::byte> AllocateAligned(int64_t bytes) {
  const auto release = [bytes](std::byte* block) { SpareBlocks::KeepOrFree(block, bytes); };
  if (void* spare = SpareBlocks::Take(bytes)) return {static_cast<std::byte*>(spare), release};
  // A huge page takes one fault and one TLB entry in place of 512. Only whole ones are advised, so
  // that a block never occupies more memory than it asked for.
  const bool huge = bytes >= int64_t{2 * kHugePageBytes};
  const int64_t alignment = huge ? int64_t{kHugePageBytes} : kAlignmentBytes;
  // Unlike aligned_alloc, this takes the exact size, so ASan sees the first byte past the end.
  void* data = nullptr;
  if (!HasRoomFor(bytes) || posix_memalign(&data, alignment, std::max<int64_t>(bytes, 1)) != 0) {
    RefuseWith(absl::StatusCode::kResourceExhausted, DescribeShortage(bytes));
  }
  if (huge) AdviseHugePages(data, bytes - bytes % alignment);
  return {static_cast<std::byte*>(data), release};
}

}  // namespace flatgrad
