// Random bits, which threads draw in any order.
#include "ops/primitives/random_units.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerUnits(const primitives::RandomUnits& units, const KernelSpec& spec) {
  constexpr int64_t kPartElements = 1 << 15;  // Tens of microseconds, well above a task's cost.
  const int64_t count = spec.outputs[0].size();
  return InRanges(units, spec, count, kPartElements, count > kPartElements);
}

}  // namespace

void AddRandomUnitsLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::RandomUnits>({.lower = LowerUnits});
}

}  // namespace flatgrad::cpu
