// The CTC loss, whose samples threads share out.
#include "ops/primitives/ctc.h"
#include "backends/cpu/lowering/lowerings.h"
#include "base/memory.h"

namespace flatgrad::cpu {
namespace {

using primitives::Ctc;

Kernel LowerCtc(const Ctc& /*ctc*/, const KernelSpec& spec) {
  const ops::Types inputs = spec.input_types();
  const auto each = inputs[0].dtype == kFloat32 ? Ctc::Run<float> : Ctc::Run<double>;
  const auto run = [=, outputs = spec.outputs](const KernelCall& call) {
    call.workers.For(inputs[0].shape[0], [&](int64_t sample, std::byte* scratch) {
      each({call, inputs, outputs, call.control}, sample, reinterpret_cast<double*>(scratch));
    });
  };
  const int64_t bytes = Ctc::RoomFor(inputs, spec.wanted[1]) * SizeOf(kFloat64);
  return {
      run,
      {.thread_scratch_bytes = RoundUp(bytes, kAlignmentBytes), .splits = inputs[0].shape[0] > 1}};
}

}  // namespace

void AddCtcLowerings(Lowerings& lowerings) { lowerings.Add<Ctc>({.lower = LowerCtc}); }

}  // namespace flatgrad::cpu
