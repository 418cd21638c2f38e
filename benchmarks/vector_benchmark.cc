// The loops of fused regions on tiles in the L1 cache, and the row-wise kernels, on one thread. A
// name ends in rows/columns.
#include <benchmark/benchmark.h>

#include <functional>
#include <string>
#include <vector>

#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/elementwise.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/kernels/row_norm.h"
#include "backends/cpu/kernels/softmax.h"
#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

// Five tiles of positive floats, which do not all start at one offset in a page.
class Operands {
 public:
  Operands(int64_t row_count, int64_t column_count)
      : rows(row_count),
        columns(column_count),
        step_(RoundUp(2 * rows * columns, 1024) + 208),
        memory_(AllocateAligned(5 * step_ * 4)) {
    for (int64_t i = 0; i < 5 * step_; ++i) floats(0)[i] = static_cast<float>(i % 23 + 1) / 7;
  }

  std::byte* bytes(int index) const { return memory_.get() + index * step_ * 4; }
  float* floats(int index) const { return reinterpret_cast<float*>(bytes(index)); }
  Tile tile(int index) const { return {bytes(index), columns * 4}; }

  const int64_t rows;
  const int64_t columns;

 private:
  int64_t step_;
  std::shared_ptr<std::byte> memory_;
};

using Sizes = std::vector<std::vector<int64_t>>;
using Body = std::function<void(benchmark::State&, const Operands&)>;

void Register(const std::string& name, const Sizes& sizes, const Body& body) {
  auto* entry = benchmark::RegisterBenchmark(name.c_str(), [body](benchmark::State& state) {
    const Operands operands(state.range(0), state.range(1));
    body(state, operands);
    state.SetItemsProcessed(state.iterations() * operands.rows * operands.columns);
  });
  for (const std::vector<int64_t>& size : sizes) entry->Args(size);
}

void RegisterLoop(const std::string& name, ElementLoop loop, const Sizes& sizes = {{16, 64}}) {
  Register(name, sizes, [loop](benchmark::State& state, const Operands& at) {
    const Tile tiles[] = {at.tile(0), at.tile(1), at.tile(2), at.tile(3)};
    for (auto _ : state) loop(tiles[0], tiles[1], tiles[2], tiles[3], at.rows, at.columns);
  });
}

void RegisterElementLoops() {
  using enum ElementOp;
  RegisterLoop("add", FindElementLoop(kAdd, kFloat32), {{1, 64}, {16, 16}, {16, 64}});
  const std::pair<const char*, ElementOp> ops[] = {
      {"maximum", kMaximum}, {"less", kLess},
      {"select", kSelect},   {"floormod", kFloorMod},
      {"exp", kExp},         {"log", kLog},
      {"tanh", kTanh},       {"sigmoid", kSigmoid},
      {"erf", kErf},         {"gelu", kGelu},
      {"sin", kSin},         {"pow", kPow},
      {"log1p", kLog1p},     {"gelu_slope", kGeluSlope}};
  for (const auto& [name, op] : ops) RegisterLoop(name, FindElementLoop(op, kFloat32));
  RegisterLoop("floormod_int32", FindElementLoop(kFloorMod, kInt32));
  for (const DType dtype : {kFloat16, kBFloat16, kUInt8, kBool}) {
    RegisterLoop("to_" + std::string(NameOf(dtype)), FindCastLoop(kFloat32, dtype));
    RegisterLoop("from_" + std::string(NameOf(dtype)), FindCastLoop(dtype, kFloat32));
  }
}

void RegisterTileLoops() {
  const Sizes sizes = {{16, 10}, {16, 64}};
  const ReduceLoops sum = FindReduceLoops(ReduceOp::kSum, kFloat32);
  for (const auto fold : {sum.fold_rows, sum.fold_columns}) {
    Register(fold == sum.fold_rows ? "sum_rows" : "sum_columns", sizes,
             [fold](benchmark::State& state, const Operands& at) {
               for (auto _ : state) fold(at.bytes(0), 1, at.tile(1), at.rows, at.columns);
             });
  }
  const std::pair<const char*, Steps> sources[] = {
      {"copy", {80, 1}}, {"repeat", {1, 0}}, {"transpose", {1, 16}}};
  for (const auto& source : sources) {
    Register(source.first, sizes, [source](benchmark::State& state, const Operands& at) {
      const CopyLoop copy = FindCopyLoop(4);
      const Steps from = {std::min(source.second.row, at.columns + 3), source.second.column};
      for (auto _ : state)
        copy(at.bytes(0), {at.columns, 1}, at.bytes(1), from, at.rows, at.columns);
    });
  }
}

void Softmax(benchmark::State& state, const Operands& at) {
  const SoftmaxLoops loops = FindSoftmaxLoops();
  for (auto _ : state) loops.softmax(at.floats(1), at.floats(0), at.rows, at.columns);
}

void SoftmaxBp(benchmark::State& state, const Operands& at) {
  const SoftmaxLoops loops = FindSoftmaxLoops();
  for (auto _ : state) {
    loops.softmax_bp(at.floats(1), at.floats(2), at.floats(0), at.rows, at.columns);
  }
}

void CrossEntropyAndBp(benchmark::State& state, const Operands& at) {
  const SoftmaxLoops loops = FindSoftmaxLoops();
  const std::vector<int64_t> labels(at.rows, 3);
  std::vector<SoftmaxScale> scales(at.rows);
  for (auto _ : state) {
    loops.cross_entropy(at.floats(1), labels.data(), at.floats(3), scales.data(), at.rows,
                        at.columns);
    loops.cross_entropy_bp(at.floats(1), labels.data(), scales.data(), at.floats(2), at.floats(0),
                           at.rows, at.columns);
  }
}

template <bool kBackward>
void LayerNorm(benchmark::State& state, const Operands& at) {
  const RowNorm norm = {at.rows, at.columns, /*centred=*/true, 1e-5F};
  std::vector<RowMoments> moments(at.rows, {1, 0, 1});
  const auto scratch = AllocateAligned(RowNormBpScratchBytes(norm));
  const auto own = AllocateAligned(RowNormBpThreadScratchBytes(norm));
  const Workers workers(1, own.get(), RowNormBpThreadScratchBytes(norm));
  float* x = at.floats(1);
  float* scale = at.floats(2);
  for (auto _ : state) {
    if (kBackward) {
      NormalizeRowsBp(norm,
                      {x, scale, moments.data(), at.floats(3), at.floats(0), at.floats(4),
                       at.floats(4) + at.columns},
                      scratch.get(), workers);
    } else {
      NormalizeRows(norm, {x, scale, at.floats(3), at.floats(0), moments.data()}, workers);
    }
  }
}

[[maybe_unused]] const bool kRegistered = [] {
  RegisterElementLoops();
  RegisterTileLoops();
  const Sizes rows = {{128, 10}, {128, 64}, {128, 768}};
  Register("softmax", rows, Softmax);
  Register("softmax_bp", rows, SoftmaxBp);
  Register("cross_entropy_and_bp", rows, CrossEntropyAndBp);
  Register("layer_norm", rows, LayerNorm<false>);
  Register("layer_norm_bp", rows, LayerNorm<true>);
  return true;
}();

}  // namespace
}  // namespace flatgrad::kernels
