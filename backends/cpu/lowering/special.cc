// Special functions, whose elements threads share out.
#include "ops/primitives/special.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerSpecial(const primitives::Special& special, const KernelSpec& spec) {
  constexpr int64_t kPartElements = 512;  // Tens of microseconds.
  const int64_t count = spec.outputs[0].size();
  return InRanges(special, spec, count, kPartElements, count > kPartElements);
}

}  // namespace

void AddSpecialLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Special>({.lower = LowerSpecial});
}

}  // namespace flatgrad::cpu
