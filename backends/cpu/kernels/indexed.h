// Reading and writing dense arrays at listed positions.
//
// A negative index counts from the end, and one out of range is refused (refusal.h) before it is
// used. Nothing is allocated, and results do not depend on the number of threads.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "graph/shape.h"

namespace flatgrad::kernels {

// A table is [batch, outer, size, inner], and what is read from it or written to it is
// [batch, outer, count, inner]. The indices are [batch, count], each choosing a whole row of
// `inner` elements, or else [batch, count, inner].
struct Indexing {
  DType dtype;
  int64_t batch;
  int64_t outer;
  int64_t size;
  int64_t count;
  int64_t inner;
  bool index_per_element;
};

void Take(const Indexing& indexing, const std::byte* table, const int64_t* indices,
          std::byte* taken, const Workers& workers);

// How an update meets what is there. All but kReplace need float32, float64, int64 or uint64.
enum class Combine : uint8_t { kReplace, kAdd, kMaximum, kMinimum };

// Fills `table` from `initial`, or with zeros if that is null, and applies the updates in order.
// Only long sums in float32 are cut into parts, so that they stay accurate however often an index
// repeats.
void Put(const Indexing& indexing, Combine combine, const std::byte* initial,
         const int64_t* indices, const std::byte* updates, std::byte* table,
         const Workers& workers);
int64_t PutScratchBytes(const Indexing& indexing, Combine combine);  // For each thread.

// Turns each of `count` rows of coordinates into a row-major position in an array of `shape`.
void FlattenIndices(IntSpan shape, const int64_t* coordinates, int64_t count, int64_t* positions,
                    const Workers& workers);

// Writes the positions of the first `count` true elements, and zeros if there are fewer.
void FindTrue(const bool* mask, int64_t size, int64_t* positions, int64_t count,
              const Workers& workers);

}  // namespace flatgrad::kernels
