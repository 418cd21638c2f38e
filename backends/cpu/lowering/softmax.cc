// Softmax and cross-entropy along rows of float32.
#include "backends/cpu/kernels/softmax.h"
#include "backends/cpu/kernels/row_parts.h"
#include "backends/cpu/lowering/lowerings.h"
#include "ops/primitives/softmax.h"

namespace flatgrad::cpu {
namespace {

using kernels::Offset;
using kernels::SoftmaxScale;

// Calls run(call, first row, count of rows) for ranges of input 0's rows.
template <typename Run>
Kernel OverRows(const KernelSpec& spec, int64_t columns, const Run& run) {
  const int64_t rows = spec.inputs[0].size() / columns;
  const auto run_all = [=](const KernelCall& call) {
    const int64_t grain = kernels::RowsPerThreadPart(rows, columns, call.workers.threads());
    call.workers.ForRanges(rows, grain, [&](int64_t begin, int64_t end, std::byte*) {
      run(call, begin, end - begin);
    });
  };
  return {run_all, {.splits = rows > 1}};
}

Kernel LowerSoftmax(const primitives::Softmax& softmax, const KernelSpec& spec) {
  const kernels::SoftmaxLoops loops = kernels::FindSoftmaxLoops();
  const auto loop = softmax.logarithm ? loops.log_softmax : loops.softmax;
  const int64_t columns = softmax.columns;
  return OverRows(spec, columns, [=](const KernelCall& call, int64_t row, int64_t rows) {
    loop(call.input<float>(0) + row * columns, call.output<float>(0) + row * columns, rows,
         columns);
  });
}

Kernel LowerSoftmaxBp(const primitives::SoftmaxBp& softmax, const KernelSpec& spec) {
  const kernels::SoftmaxLoops loops = kernels::FindSoftmaxLoops();
  const auto loop = softmax.logarithm ? loops.log_softmax_bp : loops.softmax_bp;
  const int64_t columns = softmax.columns;
  return OverRows(spec, columns, [=](const KernelCall& call, int64_t row, int64_t rows) {
    const int64_t at = row * columns;
    loop(call.input<float>(0) + at, call.input<float>(1) + at, call.output<float>(0) + at, rows,
         columns);
  });
}

Kernel LowerCrossEntropy(const primitives::CrossEntropy& /*loss*/, const KernelSpec& spec) {
  const auto loop = kernels::FindSoftmaxLoops().cross_entropy;
  const int64_t columns = spec.inputs[0].shape.back();
  return OverRows(spec, columns, [=](const KernelCall& call, int64_t row, int64_t rows) {
    loop(call.input<float>(0) + row * columns, call.input<int64_t>(1) + row,
         Offset(call.output<float>(0), row), Offset(call.output<SoftmaxScale>(1), row), rows,
         columns);
  });
}

Kernel LowerCrossEntropyBp(const primitives::CrossEntropyBp& /*loss*/, const KernelSpec& spec) {
  const auto loop = kernels::FindSoftmaxLoops().cross_entropy_bp;
  const int64_t columns = spec.inputs[0].shape.back();
  return OverRows(spec, columns, [=](const KernelCall& call, int64_t row, int64_t rows) {
    loop(call.input<float>(0) + row * columns, call.input<int64_t>(1) + row,
         call.input<SoftmaxScale>(2) + row, call.input<float>(3) + row,
         call.output<float>(0) + row * columns, rows, columns);
  });
}

}  // namespace

void AddSoftmaxLowerings(Lowerings& lowerings) {
  lowerings.Add<primitives::Softmax>({.takes = IsFloat32, .lower = LowerSoftmax});
  lowerings.Add<primitives::SoftmaxBp>({.takes = IsFloat32, .lower = LowerSoftmaxBp});
  lowerings.Add<primitives::CrossEntropy>({.takes = IsFloat32, .lower = LowerCrossEntropy});
  lowerings.Add<primitives::CrossEntropyBp>({.takes = IsFloat32, .lower = LowerCrossEntropyBp});
}

}  // namespace flatgrad::cpu
