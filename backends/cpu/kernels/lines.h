// The loops of ops/primitives/lines.h. Each line is worked out by one thread, in one order, so
// results do not depend on the number of threads. Nothing is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/lines.h"

namespace flatgrad::kernels {

using primitives::Lines;
using primitives::ScanOp;
using primitives::SparseMatrix;

void Scan(const Lines& lines, ScanOp op, bool reverse, const std::byte* x, const std::byte* factors,
          std::byte* y, const Workers& workers);

void Rank(const Lines& lines, int64_t count, bool largest, const std::byte* x, int64_t* positions,
          const Workers& workers);
int64_t RankScratchBytes(const Lines& lines, int64_t count);  // For each thread.

void Resample(const Lines& lines, const SparseMatrix& matrix, const std::byte* x, std::byte* y,
              const Workers& workers);

}  // namespace flatgrad::kernels
