// The loops of ops/primitives/order.h. Nothing is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/lines.h"

namespace flatgrad::kernels {

using primitives::Lines;

void FindExtreme(const Lines& lines, bool largest, bool last, const std::byte* x,
                 int64_t* positions, const Workers& workers);

void Rank(const Lines& lines, int64_t count, bool largest, const std::byte* x, int64_t* positions,
          const Workers& workers);
int64_t RankScratchBytes(const Lines& lines, int64_t count);  // For each thread.

// `rows` are dense lines, and x has `count` elements for each.
void Bisect(const Lines& rows, const std::byte* sorted, const std::byte* x, int64_t count,
            int64_t* places, const Workers& workers);

}  // namespace flatgrad::kernels
