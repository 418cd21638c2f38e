#include "flatgrad/graph/memory.h"

#include <algorithm>
#include <cstdlib>

#include "flatgrad/graph/refusal.h"

namespace flatgrad {

std::shared_ptr<std::byte> AllocateAligned(int64_t bytes) {
  void* data =
      std::aligned_alloc(kAlignmentBytes, RoundUp(std::max<int64_t>(bytes, 1), kAlignmentBytes));
  if (data == nullptr) {
    RefuseWith(absl::StatusCode::kResourceExhausted,
               absl::StrCat("out of memory: ", bytes, " more bytes are needed"));
  }
  return {static_cast<std::byte*>(data), [](std::byte* block) { std::free(block); }};
}

}  // namespace flatgrad
