// The recurrence and attention kernels. GFLOP counts only their matrix products.
#include <benchmark/benchmark.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/recurrence.h"
#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

class Buffers {
 public:
  float* New(int64_t count) {
    auto* data = reinterpret_cast<float*>(owned_.emplace_back(AllocateAligned(4 * count)).get());
    for (int64_t i = 0; i < count; ++i) data[i] = static_cast<float>(i * 7 % 17 - 8) / 100;
    return data;
  }

 private:
  std::vector<std::shared_ptr<std::byte>> owned_;
};

// The last two arguments are the pass (1 for backward) and the number of threads.
void Measure(benchmark::State& state, int64_t scratch_bytes, int64_t multiply_adds,
             absl::FunctionRef<void(const Workers&)> forward,
             absl::FunctionRef<void(const Workers&)> backward) {
  const int threads = static_cast<int>(state.range(5));
  const auto scratch = AllocateAligned(threads * scratch_bytes);
  const Workers workers(threads, scratch.get(), scratch_bytes);
  tbb::task_arena(threads).execute([&] {
    forward(workers);
    while (state.KeepRunning()) (state.range(4) == 1 ? backward : forward)(workers);
  });
  state.counters["GFLOP"] = {2e-9 * static_cast<double>(multiply_adds),
                             benchmark::Counter::kIsIterationInvariantRate};
}

// gates/steps/batch/hidden
void Recurrent(benchmark::State& state) {
  const int64_t gates = state.range(0);
  const RecurrenceShape shape = {gates == 4 ? Cell::kLstm : Cell::kGruResetAfter, state.range(1),
                                 state.range(2), state.range(3), false};
  const Recurrence recurrence(shape);
  const int64_t size = (shape.steps + 1) * shape.batch * shape.hidden;
  Buffers buffers;
  const float* weights =
      buffers.New(gates * FindGemmBlocks<float>().PackedElements(shape.hidden, shape.hidden));
  const RecurrenceForward forward = {.fed = buffers.New(gates * size),
                                     .weights = weights,
                                     .states = buffers.New(size),
                                     .cells = buffers.New(size),
                                     .saved = buffers.New(4 * size)};
  const RecurrenceBackward backward = {weights,
                                       forward.states,
                                       forward.cells,
                                       forward.saved,
                                       nullptr,
                                       buffers.New(size),
                                       nullptr,
                                       nullptr,
                                       buffers.New(gates * size),
                                       buffers.New(gates * size)};
  const auto scratch = AllocateAligned(recurrence.scratch_bytes());
  Measure(
      state, recurrence.thread_scratch_bytes(),
      shape.steps * shape.batch * gates * shape.hidden * shape.hidden,
      [&](const Workers& workers) { recurrence.Forward(forward, scratch.get(), workers); },
      [&](const Workers& workers) { recurrence.Backward(backward, scratch.get(), workers); });
}

// batch/heads/length/depth, on slices of one [batch, length, 3, heads, depth] product.
void SelfAttention(benchmark::State& state) {
  const Shape heads = {state.range(0), state.range(1)};
  const int64_t length = state.range(2);
  const int64_t depth = state.range(3);
  const int64_t width = heads[1] * depth;
  const HeadSteps in = {{3 * length * width, depth}, {3 * width, 1}};
  const HeadSteps out = {{length * width, depth}, {width, 1}};
  const Attention attention({heads,
                             length,
                             length,
                             depth,
                             depth,
                             0.125F,
                             false,
                             MaskKind::kNone,
                             in,
                             in,
                             in,
                             {},
                             out,
                             out,
                             out,
                             out,
                             out});
  const int64_t size = heads[0] * length * width;
  const int64_t rows = ElementCount(heads) * length;
  Buffers buffers;
  const float* qkv = buffers.New(3 * size);
  const AttentionOperands operands = {qkv, qkv + width, qkv + 2 * width, nullptr};
  float* y = buffers.New(size);
  const float* upstream = buffers.New(size);
  std::vector<SoftmaxRow> softmax(rows);
  const AttentionGradients gradients = {
      buffers.New(size * Attention::KeyParts(ElementCount(heads), length, length)),
      buffers.New(size), buffers.New(size), nullptr};
  Measure(
      state, std::max(attention.thread_scratch_bytes(false), attention.thread_scratch_bytes(true)),
      rows * length * depth * (state.range(4) == 1 ? 5 : 2),
      [&](const Workers& workers) { attention.Forward(operands, y, softmax.data(), workers); },
      [&](const Workers& workers) {
        attention.Backward(operands, y, softmax.data(), upstream, gradients, workers);
      });
}

void Passes(benchmark::internal::Benchmark* family,
            const std::vector<std::vector<int64_t>>& cases) {
  for (const std::vector<int64_t>& sizes : cases) {
    family->ArgsProduct({{sizes[0]}, {sizes[1]}, {sizes[2]}, {sizes[3]}, {0, 1}, {1, 2}});
  }
  family->UseRealTime();
}

BENCHMARK(Recurrent)->Apply([](benchmark::internal::Benchmark* family) {
  Passes(family,
         {{4, 64, 32, 256}, {3, 64, 32, 256}, {4, 64, 1, 256}, {4, 50, 7, 100}, {4, 16, 16, 1024}});
});
BENCHMARK(SelfAttention)->Apply([](benchmark::internal::Benchmark* family) {
  Passes(family, {{8, 4, 128, 64}, {1, 12, 197, 64}, {1, 12, 32, 32}, {1, 1, 2048, 64}});
});

}  // namespace
}  // namespace flatgrad::kernels
