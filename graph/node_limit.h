// How many nodes a graph may have. Each reader asks before it builds any of them. Internal.
#pragma once

#include <cstddef>

#include "base/refusal.h"

namespace flatgrad {

inline constexpr size_t kMaxNodes = 10'000'000;

inline void CheckNodeCount(size_t count) {
  if (count > kMaxNodes) Refuse("the graph has more than the limit of ", kMaxNodes, " nodes");
}

}  // namespace flatgrad
