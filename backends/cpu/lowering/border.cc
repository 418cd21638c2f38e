// Borders, whose rows threads share.
#include "ops/primitives/border.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerBorder(const primitives::AddBorder& border, const KernelSpec& spec) {
  constexpr int64_t kPartBytes = 16384;  // They stay in the first-level cache for their borders.
  const TensorType& y = spec.outputs[0];
  const int64_t rows = y.shape[0] * y.shape[1];
  return InRanges(border, spec, rows, DivideRoundingUp(kPartBytes, y.bytes() / rows), true);
}

}  // namespace

void AddBorderLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::AddBorder>({.lower = LowerBorder});
}

}  // namespace flatgrad::cpu
