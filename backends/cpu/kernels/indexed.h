// The loops of ops/primitives/indexed.h. Nothing is allocated, and results do not depend on the
// number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/indexed.h"

namespace flatgrad::kernels {

using primitives::Combine;
using primitives::Indexing;

void Take(const Indexing& indexing, const std::byte* table, const int64_t* indices,
          std::byte* taken, const Workers& workers);

// Fills `table` from `initial`, or with zeros if that is null, and applies the updates in order.
// Only long sums in float32 are cut into parts, so that they stay accurate however often an index
// repeats.
void Put(const Indexing& indexing, Combine combine, const std::byte* initial,
         const int64_t* indices, const std::byte* updates, std::byte* table,
         const Workers& workers);
int64_t PutScratchBytes(const Indexing& indexing, Combine combine);  // For each thread.

// Writes the positions of the first `count` true elements, and zeros if there are fewer.
void FindTrue(const bool* mask, int64_t size, int64_t* positions, int64_t count,
              const Workers& workers);

}  // namespace flatgrad::kernels
