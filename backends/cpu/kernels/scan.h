// The loops of ops/primitives/scan.h. Each line is worked out by one thread, in one order, so
// results do not depend on the number of threads. Nothing is allocated.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/scan.h"

namespace flatgrad::kernels {

using primitives::Lines;
using primitives::ScanOp;

void Scan(const Lines& lines, ScanOp op, bool reverse, const std::byte* x, const std::byte* factors,
          std::byte* y, const Workers& workers);

}  // namespace flatgrad::kernels
