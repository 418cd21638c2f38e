// The steps of pooling.
#include "ops/primitives/pooling.h"
#include "backends/cpu/kernels/pool.h"
#include "backends/cpu/lowering/lowerings.h"

namespace flatgrad::cpu {
namespace {

using kernels::Winner;
using primitives::Pooling;

template <typename T>
void RunStep(const kernels::Pool<T>& pool, Pooling::Step step, const KernelCall& call) {
  const T* from = call.input<T>(0);
  T* to = call.output<T>(0);
  switch (step) {
    case Pooling::kMax:
      return pool.Max(from, to, call.output<Winner<T>>(1), call.workers);
    case Pooling::kSum:
      return pool.Sum(from, to, call.workers);
    case Pooling::kPick:
      return pool.Pick(from, call.input<Winner<T>>(1), to, call.workers);
    case Pooling::kRoute:
      return pool.Route(from, call.input<Winner<T>>(1), to, call.workers, call.epilogue);
    case Pooling::kSpread:
      return pool.Spread(from, to, call.workers, call.epilogue);
  }
}

Kernel LowerPooling(const Pooling& pooling, const KernelSpec& spec) {
  const Layout& images = spec.inputs[0];
  return primitives::VisitFloat(images.dtype, [&]<typename T>(T) {
    const kernels::Pool<T> pool({images.shape.front(), images.shape.back(), pooling.window});
    const auto run = [pool, step = pooling.step](const KernelCall& call) {
      RunStep(pool, step, call);
    };
    if (!pooling.scatters()) return Kernel{run, {.splits = pool.gathers_in_parts(), .outputs = 1}};
    const int64_t parts = pool.scatter_parts();
    return Kernel{run, {.epilogue_parts = parts, .splits = parts > 1}};
  });
}

}  // namespace

void AddPoolingLowerings(Lowerings& lowerings) { lowerings.Add<Pooling>({.lower = LowerPooling}); }

}  // namespace flatgrad::cpu
