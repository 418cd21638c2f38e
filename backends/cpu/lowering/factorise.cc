// Factorisations. Threads share out a batch of small matrices, and else the products within each.
#include "ops/primitives/factorise.h"
#include "backends/cpu/kernels/blas_loops.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

constexpr int64_t kSmallElements = 1 << 16;  // Of a matrix whose work fits in a thread's scratch.
constexpr int64_t kPartElements = 1 << 10;   // Some microseconds.

template <typename T>
Kernel LowerAs(const primitives::Factorise& how, const KernelSpec& spec) {
  const ops::Types inputs = spec.input_types();
  const int64_t count = primitives::Factorise::CountOf(inputs);
  const int64_t size = inputs[0].size() / count;
  const int64_t work_bytes = how.WorkBytes(inputs);
  const int64_t loop_bytes = kernels::FastBlasLoops<T>::ScratchBytes(
      std::max(inputs[0].shape.back(), inputs[0].shape.end()[-2]));
  const bool by_matrix = count > 1 && size <= kSmallElements;
  const auto run = [=, outputs = spec.outputs](const KernelCall& call) {
    const auto some = [&](int64_t begin, int64_t end, const kernels::Workers& workers,
                          std::byte* work) {
      const kernels::FastBlasLoops<T> loops(workers);
      for (int64_t index = begin; index < end; ++index) {
        call.control.RefuseIfCancelled();
        how.Run<T>({call, inputs, outputs, call.control}, index, loops,
                   {work, static_cast<size_t>(work_bytes)});
      }
    };
    if (!by_matrix) return some(0, count, call.workers, call.scratch);
    call.workers.ForRanges(count, DivideRoundingUp(kPartElements, size),
                           [&](int64_t begin, int64_t end, std::byte* scratch) {
                             some(begin, end, call.workers.Serial(scratch), scratch + loop_bytes);
                           });
  };
  return {run,
          {.scratch_bytes = by_matrix ? 0 : work_bytes,
           .thread_scratch_bytes = loop_bytes + (by_matrix ? work_bytes : 0),
           .splits = true,
           .outputs = static_cast<int>(spec.outputs.size())}};
}

Kernel LowerFactorise(const primitives::Factorise& how, const KernelSpec& spec) {
  return spec.inputs[0].dtype == kFloat32 ? LowerAs<float>(how, spec) : LowerAs<double>(how, spec);
}

}  // namespace

void AddFactoriseLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Factorise>({.lower = LowerFactorise});
}

}  // namespace flatgrad::cpu
