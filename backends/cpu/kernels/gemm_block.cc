#include "backends/cpu/kernels/gemm_block.h"

#include <algorithm>
#include <array>
#include <utility>
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/gemm_block.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/gemm_pack-inl.h"
#include "backends/cpu/kernels/gemm_pairs-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// Under half of the smallest L2 cache that comes with the instruction set (512 KiB with AVX2,
// 1 MiB with AVX-512 and NEON), which leaves room for the other operands.
constexpr int kBlockBytes = kTileVectors == 4 ? 416 << 10 : 208 << 10;

// One tile of rows against a run of panels.
template <typename T, bool kPairs>
struct Sweep {
  Matrix<T> a;
  const T* b;
  int64_t b_row_step;
  int64_t b_panel_step;
  T* c;
  int64_t c_row_step;
  int64_t depth;
  int64_t tiles;
  bool accumulate;
  Errands* errands;
};

template <typename T, bool kPairs, int kRows, int kVectors, bool kErrands = false>
HWY_NOINLINE void RunSweep(const Sweep<T, kPairs>& sweep) {
  constexpr int kColumns = kVectors * kLanesOf<T>;
  constexpr int kPanels = (kVectors + kTileVectors - 1) / kTileVectors;
  const T* b = sweep.b;
  T* c = sweep.c;
  const int64_t c_row_step = sweep.c_row_step;
  for (int64_t left = sweep.tiles; left > 0; --left) {
    // The result's lines arrive while the sums run.
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FLATGRAD_UNROLL
      for (int j = kColumns - 1; j >= 0; j -= kLineElements<T>) {
        __builtin_prefetch(c + r * c_row_step + j);
      }
    }
    RegisterTile<T, kRows, kVectors, kPairs> tile;
    const auto [a_row_step, a_depth_step] = sweep.a.steps;
    int64_t k = 0;
    while (kErrands && k < sweep.depth && !sweep.errands->empty()) {
      const Errands::Lines lines = sweep.errands->Take(sweep.depth - k);
      tile.template Accumulate<true>(sweep.a.data + k * a_depth_step, a_row_step, a_depth_step,
                                     b + k * sweep.b_row_step, sweep.b_row_step, lines.count, 0,
                                     lines.first, lines.step_bytes);
      k += lines.count;
    }
    tile.Accumulate(sweep.a.data + k * a_depth_step, a_row_step, a_depth_step,
                    b + k * sweep.b_row_step, sweep.b_row_step, sweep.depth - k,
                    sweep.b_panel_step);
    if (sweep.accumulate) tile.AddFrom(c, c_row_step);
    tile.Store(c, c_row_step);
    b += kPanels * sweep.b_panel_step;
    c += kColumns;
  }
}

template <typename T, bool kPairs, int... kIndex>
constexpr auto MakeSweeps(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&RunSweep<T, kPairs, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

template <typename T, bool kPairs>
HWY_INLINE void RunSweep(int rows, int64_t vectors, const Sweep<T, kPairs>& sweep) {
  static constexpr auto kSweeps =
      MakeSweeps<T, kPairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kSweeps[(rows - 1) * kTileVectors + vectors - 1](sweep);
}

// `sweep` has one tile, whose last vector may reach past the result's `columns`.
template <typename T, bool kPairs>
HWY_NOINLINE void MultiplyEdge(Sweep<T, kPairs>& sweep, int rows, int64_t columns) {
  const int64_t vectors = DivideRoundingUp(columns, kLanesOf<T>);
  if (columns % kLanesOf<T> == 0) return RunSweep(rows, vectors, sweep);
  HWY_ALIGN T sums[kTileRows * kPanelColumns<T>];
  T* c = std::exchange(sweep.c, sums);
  const int64_t c_row_step = std::exchange(sweep.c_row_step, kPanelColumns<T>);
  const bool accumulate = std::exchange(sweep.accumulate, false);
  RunSweep(rows, vectors, sweep);
  MoveRows(sums, rows, columns, c, c_row_step, accumulate);
}

template <typename T, bool kPairs>
HWY_INLINE void MultiplyTileRows(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t c_row_step,
                                 int rows, int64_t columns, int64_t depth, bool accumulate) {
  constexpr int kColumns = kPanelColumns<T>;
  const int64_t panels = columns / kColumns;
  Sweep<T, kPairs> sweep = {a,          b.data, b.row_step, b.panel_step, c,
                            c_row_step, depth,  panels,     accumulate,   b.errands};
  if (rows <= 2 && panels >= 2) {  // Two panels at once keep enough sums in flight.
    sweep.tiles = panels / 2;
    (rows == 1 ? RunSweep<T, kPairs, 1, 2 * kTileVectors>
               : RunSweep<T, kPairs, 2, 2 * kTileVectors>)(sweep);
    sweep.b += 2 * sweep.tiles * b.panel_step;
    sweep.c += 2 * sweep.tiles * kColumns;
    sweep.tiles = panels % 2;
  }
  if (b.errands != nullptr && !b.errands->empty() && rows == kTileRows) {
    RunSweep<T, kPairs, kTileRows, kTileVectors, /*kErrands=*/true>(sweep);
  } else if (sweep.tiles > 0) {
    RunSweep(rows, kTileVectors, sweep);
  }
  if (columns % kColumns == 0) return;
  sweep.b = b.edge;
  sweep.b_row_step = b.edge_row_step;
  sweep.c = c + panels * kColumns;
  sweep.tiles = 1;
  MultiplyEdge(sweep, rows, columns % kColumns);
}

template <typename T, bool kPairs = false>
void Multiply(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t c_row_step, int64_t rows,
              int64_t columns, int64_t depth, bool accumulate) {
  for (int64_t row = 0; row < rows;) {
    const int count = NextTileRows(rows - row);
    MultiplyTileRows<T, kPairs>(a.From(row, 0), b, c + row * c_row_step, c_row_step, count, columns,
                                depth, accumulate);
    row += count;
  }
}

// Copies `rows` adjacent rows of a transposed a, as [depth][kLeftRows].
template <typename T>
void PackLeft(const Matrix<T>& a, int64_t rows, int64_t depth, T* room) {
  constexpr int kRows = GemmGeometry::kLeftRows;
  constexpr int64_t kStepsAhead = 16;  // Each is on another page, where no hardware prefetches.
  const hn::ScalableTag<T> d;
  const int64_t step = a.steps.column;
  const T* from = a.data;
  for (int64_t k = 0; k < depth; ++k, from += step, room += kRows) {
    const T* ahead = from + kStepsAhead * step;
    FLATGRAD_UNROLL
    for (int i = 0; i < kRows; i += kLineElements<T>) __builtin_prefetch(ahead + i);
    __builtin_prefetch(ahead + kRows - 1);
    if (rows < kRows) {
      MoveExactly<false>(from, room, rows);
      continue;
    }
    FLATGRAD_UNROLL
    for (int i = 0; i < kRows; i += kLanesOf<T>) hn::StoreU(hn::LoadU(d, from + i), d, room + i);
  }
}

template <typename T>
void MultiplyPackingLeft(const Matrix<T>& a, const Panels<T>& b, T* c, int64_t c_row_step,
                         int64_t rows, int64_t columns, int64_t depth, bool accumulate, T* room) {
  constexpr int kRows = GemmGeometry::kLeftRows;
  ForLeftRows(rows, [&](int64_t row, int64_t count) {
    PackLeft(a.From(row, 0), count, depth, room);
    Multiply({room, {1, kRows}}, b, c + row * c_row_step, c_row_step, count, columns, depth,
             accumulate);
  });
}

// kX x kY dot products, each with a vector of sums that runs along the depth.
template <typename T, int kX, int kY>
HWY_NOINLINE void DotTile(const T* x, int64_t x_step, const T* y, int64_t y_step, T* c,
                          Steps c_steps, int64_t depth, bool accumulate) {
  const hn::ScalableTag<T> d;
  RegisterTile<T, kX, kY> tile;
  const int64_t whole = depth / kLanesOf<T> * kLanesOf<T>;
  for (int64_t k = 0; k < whole; k += kLanesOf<T>) {
    hn::Vec<decltype(d)> left[kX];
    FLATGRAD_UNROLL
    for (int i = 0; i < kX; ++i) left[i] = hn::LoadU(d, x + i * x_step + k);
    FLATGRAD_UNROLL
    for (int j = 0; j < kY; ++j) {
      const auto right = hn::LoadU(d, y + j * y_step + k);
      FLATGRAD_UNROLL
      for (int i = 0; i < kX; ++i) tile.sums[i][j] = hn::MulAdd(left[i], right, tile.sums[i][j]);
    }
  }
  if (whole > 0 && whole < depth) {
    // The last vector overlaps the one before. Both factors are masked, as 0 * inf would be NaN.
    const auto seen = hn::FirstN(d, whole + kLanesOf<T> - depth);
    const int64_t k = depth - kLanesOf<T>;
    FLATGRAD_UNROLL
    for (int index = 0; index < kX * kY; ++index) {
      auto& sum = tile.sums[index / kY][index % kY];
      sum = hn::MulAdd(hn::IfThenZeroElse(seen, hn::LoadU(d, x + index / kY * x_step + k)),
                       hn::IfThenZeroElse(seen, hn::LoadU(d, y + index % kY * y_step + k)), sum);
    }
  }
  FLATGRAD_UNROLL
  for (int index = 0; index < kX * kY; ++index) {
    const T sum = hn::GetLane(hn::SumOfLanes(d, tile.sums[index / kY][index % kY]));
    T& result = c[index / kY * c_steps.row + index % kY * c_steps.column];
    result = accumulate ? result + sum : sum;
  }
}

template <typename T, int kY>
HWY_INLINE void DotColumns(const Matrix<T>& x, const T* y, int64_t y_step, T* c, Steps c_steps,
                           int64_t x_rows, int64_t depth, bool accumulate) {
  for (int64_t i = 0; i < x_rows;) {
    const int64_t count = x_rows - i == 4 ? 2 : std::min<int64_t>(x_rows - i, 3);
    const auto tile = count == 3   ? DotTile<T, 3, kY>
                      : count == 2 ? DotTile<T, 2, kY>
                                   : DotTile<T, 1, kY>;
    tile(x.data + i * x.steps.row, x.steps.row, y, y_step, c + i * c_steps.row, c_steps, depth,
         accumulate);
    i += count;
  }
}

template <typename T>
void ShortDots(const Matrix<T>& x, const Matrix<T>& y, T* c, Steps c_steps, int64_t x_rows,
               int64_t y_rows, int64_t depth, bool accumulate) {
  for (int64_t j = 0; j < y_rows; ++j) {
    for (int64_t i = 0; i < x_rows; ++i) {
      T sum = 0;
      for (int64_t k = 0; k < depth; ++k) sum += *x.From(i, k).data * *y.From(j, k).data;
      T& result = c[i * c_steps.row + j * c_steps.column];
      result = accumulate ? result + sum : sum;
    }
  }
}

template <typename T>
void Dots(const Matrix<T>& x, const Matrix<T>& y, T* c, Steps c_steps, int64_t x_rows,
          int64_t y_rows, int64_t depth, bool accumulate) {
  if (depth < kLanesOf<T>) return ShortDots(x, y, c, c_steps, x_rows, y_rows, depth, accumulate);
  int64_t j = 0;
  for (; j + 4 <= y_rows; j += 4) {
    DotColumns<T, 4>(x, y.From(j, 0).data, y.steps.row, c + j * c_steps.column, c_steps, x_rows,
                     depth, accumulate);
  }
  for (; j < y_rows; ++j) {
    DotColumns<T, 1>(x, y.From(j, 0).data, y.steps.row, c + j * c_steps.column, c_steps, x_rows,
                     depth, accumulate);
  }
}

template <typename T>
constexpr GemmBlocks<T> kBlocks = {
    {sizeof(T), kLanesOf<T>, kTileRows, kPanelColumns<T>, kBlockBytes / sizeof(T)},
    Pack<T>,
    PackEdge<T>,
    Multiply<T>,
    MultiplyPackingLeft<T>,
    Dots<T>};

const GemmBlocks<float>* FloatGemmBlocks() { return &kBlocks<float>; }
const GemmBlocks<double>* DoubleGemmBlocks() {
  if constexpr (!Keeps(kFloat64)) RefuseLeftOut("the product in float64", "float64");
  return &kBlocks<double>;
}

const PairBlocks* NativePairBlocks() {
#if HWY_TARGET == HWY_AVX3
  if constexpr (!Keeps(kBFloat16)) return nullptr;
  static constexpr PairBlocks kPairBlocks = {RoundLeft, RoundRight, Multiply<float, true>};
  // AMD's cores multiply pairs as fast as floats. Intel's take longer for a pair than for two.
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) return &kPairBlocks;
#endif
  return nullptr;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FloatGemmBlocks);
HWY_EXPORT(DoubleGemmBlocks);
HWY_EXPORT(NativePairBlocks);

const PairBlocks* FindPairBlocks() { return HWY_DYNAMIC_DISPATCH(NativePairBlocks)(); }

template <>
const GemmBlocks<float>& FindGemmBlocks() {
  return *HWY_DYNAMIC_DISPATCH(FloatGemmBlocks)();
}

template <>
const GemmBlocks<double>& FindGemmBlocks() {
  return *HWY_DYNAMIC_DISPATCH(DoubleGemmBlocks)();
}

}  // namespace flatgrad::kernels
#endif
