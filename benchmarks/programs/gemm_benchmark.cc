// The matrix product on the shapes of training and inference, packing included. A name gives the
// operands' layouts (N as stored, T transposed, P packed beforehand), then m/n/k/threads.
#include <benchmark/benchmark.h>
#include <oneapi/tbb/task_arena.h>

#include <array>
#include <string>
#include <thread>

#include "backends/cpu/kernels/gemm.h"
#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

template <typename T>
std::shared_ptr<T> Filled(int64_t count) {
  auto data = std::reinterpret_pointer_cast<T>(AllocateAligned(count * sizeof(T)));
  for (int64_t i = 0; i < count; ++i) data.get()[i] = static_cast<T>(i % 17 - 8) / 7;
  return data;
}

template <typename T>
void Product(benchmark::State& state, const std::string& layouts) {
  const int64_t m = state.range(0);
  const int64_t n = state.range(1);
  const int64_t k = state.range(2);
  const int threads = static_cast<int>(state.range(3));
  const Gemm<T> gemm({.m = m,
                      .n = n,
                      .k = k,
                      .a = layouts[0] == 'T' ? Steps{1, m} : Steps{k, 1},
                      .b = layouts[1] == 'T' ? Steps{1, k} : Steps{n, 1},
                      .b_packed = layouts[1] == 'P'});
  const auto a = Filled<T>(m * k);
  const auto b = Filled<T>(FindGemmBlocks<T>().PackedElements(k, n));
  const auto c = Filled<T>(m * n);
  const auto scratch = AllocateAligned(gemm.scratch_bytes());
  const auto thread_scratch = AllocateAligned(threads * gemm.thread_scratch_bytes());
  const Workers workers(threads, thread_scratch.get(), gemm.thread_scratch_bytes());
  tbb::task_arena(threads).execute([&] {
    while (state.KeepRunning()) gemm.Run(a.get(), b.get(), c.get(), scratch.get(), workers);
  });
  const auto rate = benchmark::Counter::kIsIterationInvariantRate;
  state.counters["GFLOP"] = {gemm.flops() / 1e9, rate};
  state.counters["GB"] = {static_cast<double>((m * k + k * n + m * n) * sizeof(T)) / 1e9, rate};
}

struct Case {
  const char* layouts;
  int64_t m, n, k;
};

constexpr Case kCases[] = {
    {"NN", 1024, 1024, 1024}, {"NT", 1024, 1024, 1024}, {"TN", 1024, 1024, 1024},
    {"NN", 128, 512, 784},    {"NT", 128, 512, 784},    {"NP", 128, 512, 784},
    {"TN", 784, 512, 128},    {"TN", 512, 784, 128},    {"TN", 256, 1024, 1024},
    {"TN", 1024, 256, 1024},  {"NT", 1024, 768, 256},   {"NN", 1024, 256, 1024},
    {"NT", 128, 10, 256},     {"NN", 128, 256, 10},     {"TN", 10, 256, 128},
    {"TN", 256, 10, 128},     {"NN", 64, 64, 64},       {"NT", 64, 64, 64},
    {"TN", 64, 64, 64},       {"NN", 16, 32, 16},       {"NT", 16, 32, 16},
    {"NT", 16, 4, 32},        {"NN", 1, 4096, 4096},    {"NT", 1, 4096, 4096},
    {"NN", 4096, 1, 4096},    {"TN", 4096, 1, 4096},    {"NN", 1, 512, 784},
    {"NT", 1, 512, 784},      {"NN", 8, 1024, 1024},    {"NT", 8, 1024, 1024},
    {"NN", 32, 1024, 256},    {"NP", 32, 1024, 256},    {"NN", 333, 517, 771},
    {"TN", 64, 64, 65536},    {"NT", 8, 8, 1 << 18},
};

template <typename T>
void Register(const std::string& dtype, const Case& product) {
  const int64_t cores = std::thread::hardware_concurrency();
  const std::string name = dtype + "/" + product.layouts;
  benchmark::RegisterBenchmark(name.c_str(), Product<T>, product.layouts)
      ->Args({product.m, product.n, product.k, 1});
  if (cores == 1) return;
  benchmark::RegisterBenchmark(name.c_str(), Product<T>, product.layouts)
      ->Args({product.m, product.n, product.k, cores})
      ->UseRealTime();
}

}  // namespace
}  // namespace flatgrad::kernels

int main(int argc, char** argv) {
  using flatgrad::kernels::kCases;
  using flatgrad::kernels::Register;
  for (const auto& product : kCases) Register<float>("float32", product);
  Register<double>("float64", kCases[0]);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
