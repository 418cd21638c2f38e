// Selection, whose lines threads share out.
#include "ops/primitives/select_place.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

Kernel LowerSelectPlace(const primitives::SelectPlace& select, const KernelSpec& spec) {
  constexpr int64_t kPartElements = 2048;  // Tens of microseconds.
  const int64_t size = spec.inputs[0].shape[2];
  const int64_t lines = spec.outputs[0].size();
  const auto run = [=](const KernelCall& call) {
    const auto some = [&](int64_t begin, int64_t end, std::byte* scratch) {
      for (int64_t line = begin; line < end; ++line) {
        call.output<int64_t>(0)[line] = select.Find(call.input<float>(0) + line * size, size,
                                                    reinterpret_cast<uint64_t*>(scratch));
      }
    };
    call.workers.ForRanges(lines, DivideRoundingUp(kPartElements, size), some);
  };
  return {run,
          {.thread_scratch_bytes = RoundUp(size * SizeOf(kUInt64), kAlignmentBytes),
           .splits = lines > 1}};
}

}  // namespace

void AddSelectPlaceLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::SelectPlace>({.takes = IsFloat32, .lower = LowerSelectPlace});
}

}  // namespace flatgrad::cpu
