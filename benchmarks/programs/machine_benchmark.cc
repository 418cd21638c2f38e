// The machine's limits on all cores, as items a second: FLOP in float32, and bytes read.
#include <benchmark/benchmark.h>

#include <array>
#include <vector>

namespace {

// Enough independent sums to hide the latency of a multiply-add, and few enough for the registers.
#ifdef __AVX512F__
constexpr int64_t kLanes = 16;
constexpr int64_t kChains = 16;
#else
constexpr int64_t kLanes = 8;
constexpr int64_t kChains = 12;
#endif
using Vector [[gnu::vector_size(kLanes * sizeof(float))]] = float;

void MultiplyAdd(benchmark::State& state) {
  constexpr int64_t kSteps = 1 << 20;
  std::array<Vector, kChains> sums = {};
  while (state.KeepRunning()) {
    benchmark::DoNotOptimize(sums);
    for (int64_t step = 0; step < kSteps; ++step) {
#pragma GCC unroll 16
      for (Vector& sum : sums) sum = sum * 0.999F + 0.001F;
    }
  }
  state.SetItemsProcessed(state.iterations() * kSteps * kChains * kLanes * 2);
}
BENCHMARK(MultiplyAdd)->ThreadPerCpu()->UseRealTime();

void Read(benchmark::State& state) {
  const int64_t bytes = (int64_t{256} << 20) / state.threads();
  const std::vector<Vector> x(bytes / sizeof(Vector));
  const std::vector<Vector> y(x.size());
  while (state.KeepRunning()) {
    Vector sum = {};
    for (size_t i = 0; i < x.size(); ++i) sum += x[i] * y[i];
    benchmark::DoNotOptimize(sum);
  }
  state.SetItemsProcessed(state.iterations() * bytes * 2);
}
BENCHMARK(Read)->ThreadPerCpu()->UseRealTime();

}  // namespace
