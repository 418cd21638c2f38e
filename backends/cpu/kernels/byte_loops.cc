// The product of a cell's windows and its panel, and the table of loops for each dot product.
#include "backends/cpu/kernels/byte_loops.h"

#include <array>
#include <cstring>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/byte_loops.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/byte_depthwise-inl.h"
#include "backends/cpu/kernels/byte_finish-inl.h"
#include "backends/cpu/kernels/byte_panel-inl.h"
#include "backends/cpu/kernels/byte_windows-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

static_assert(kByteRows == kTileRows);

// So much of a panel is used by all of a cell's rows before the next, and stays in L1.
constexpr int64_t kChunkBytes = 24 << 10;

// Register tiles, one below the other.
struct Tiles {
  const std::byte* left;
  int64_t left_step;
  const int8_t* right;
  int64_t right_step;
  int64_t steps;
  const int32_t* starts;
  int64_t start_step;
  int32_t* sums;
  int64_t sum_step;
  const int8_t* ahead;  // Each step asks for a cache line from here on, up to `ahead_end`.
  const int8_t* ahead_end;
  Finisher* finisher;  // For the last chunk of a layer that scales.
};

// What becomes of a tile's sums.
enum class Ending : uint8_t { kStored, kFloats, kBytes };

// Moves `tiles` on to the rows below.
template <class Dot, int kRows, int kVectors, Ending kEnding = Ending::kStored>
HWY_NOINLINE void RunTiles(Tiles& tiles, int64_t count) {
  const WordTag d;
  const auto [left_step, right_step, steps, start_step, sum_step] =
      std::array{tiles.left_step, tiles.right_step, tiles.steps, tiles.start_step, tiles.sum_step};
  do {
    Words sums[kRows][kVectors];
    const int32_t* starts = tiles.starts;
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r, starts += start_step) {
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::LoadU(d, starts + v * kWordLanes);
    }
    tiles.starts = starts;
    // Two bases, so that x86 reaches all six rows by scaled indexing.
    const std::byte* upper = tiles.left;
    const std::byte* lower = kRows > 3 ? upper + 3 * left_step : upper;
    const int8_t* from = tiles.right;
    const int8_t* ahead = tiles.ahead < tiles.ahead_end ? tiles.ahead : from;
    int64_t left_over = steps;
    do {
      if (kRows > 2) __builtin_prefetch(ahead, 0, 2);
      ahead += kAlignmentBytes;
      Words right[kVectors];
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v)
        right[v] = Dot::LoadRight(from + v * kWordLanes * Dot::kDepth);
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        int32_t word;
        std::memcpy(&word, (r < 3 ? upper : lower) + r % 3 * left_step, sizeof(word));
        const Words left = hn::Set(d, word);
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::Add(sums[r][v], left, right[v]);
      }
      upper += sizeof(int32_t);
      lower += sizeof(int32_t);
      from += right_step;
    } while (--left_over > 0);
    tiles.left += kRows * left_step;
    tiles.ahead += steps * kAlignmentBytes;
    if constexpr (kEnding != Ending::kStored) {
      tiles.finisher->FromRegisters<kEnding == Ending::kBytes>(sums);
      tiles.sums += kRows * sum_step;
      continue;
    }
    int32_t* to = tiles.sums;
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r, to += sum_step) {
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[r][v], d, to + v * kWordLanes);
    }
    tiles.sums = to;
  } while (--count > 0);
}

template <class Dot, int... kIndex>
constexpr auto MakeTileLoops(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{&RunTiles<Dot, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

// Returns how many of the first rows are finished.
template <class Dot>
HWY_INLINE int64_t RunRows(Tiles tiles, int64_t rows, int64_t vectors, bool rounds,
                           absl::Span<const Footprint> wanted) {
  static constexpr auto kLoops =
      MakeTileLoops<Dot>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  int64_t finished = 0;
  for (int64_t row = 0; row < rows;) {
    const int height = NextTileRows(rows - row);
    const int64_t count = wanted.empty() ? std::max<int64_t>((rows - row - 4) / kTileRows, 1) : 1;
    auto loop = kLoops[(height - 1) * kTileVectors + vectors - 1];
    if constexpr (kTileVectors == 4) {
      if (tiles.finisher != nullptr && height == kTileRows) {
        loop = rounds ? RunTiles<Dot, kTileRows, 4, Ending::kBytes>
                      : RunTiles<Dot, kTileRows, 4, Ending::kFloats>;
        finished += count * height;
      }
    }
    AskFor(wanted, row, height);
    loop(tiles, count);
    row += count * height;
  }
  return finished;
}

// From memory of any alignment.
HWY_INLINE Words LoadWords(const std::byte* from) {
#if HWY_TARGET == HWY_SCALAR
  int32_t word = 0;
  std::memcpy(&word, from, sizeof(word));
  return hn::Set(WordTag(), word);
#else
  return hn::BitCast(WordTag(),
                     hn::LoadU(hn::ScalableTag<uint8_t>(), reinterpret_cast<const uint8_t*>(from)));
#endif
}

// A window's last vector reaches past its end, where it meets zeros. Thin layers have no other.
template <class Dot>
void SumWindows(const std::byte* windows, int64_t step, int64_t rows, int64_t depth,
                int32_t* sums) {
  using Left = typename Dot::Left;
  constexpr int64_t kTerms = kWordLanes * Dot::kDepth;  // Of a vector.
  constexpr int64_t kBytes = kWordLanes * sizeof(int32_t);
  const WordTag d;
  const int64_t whole = (depth - 1) / kTerms;
  int8_t last_ones[kTerms] = {};
  std::fill_n(last_ones, depth - whole * kTerms, 1);
  const Words last = Dot::LoadRight(last_ones);
  const std::byte* end = windows + (rows - 1) * step + depth * sizeof(Left);
  for (int64_t row = 0; row < rows; ++row, windows += step) {
    Words sum = hn::Zero(d);
    for (int64_t i = 0; i < whole; ++i)
      sum = Dot::Add(sum, LoadWords(windows + i * kBytes), hn::Set(d, Dot::kOnes));
    const bool has_room = end - windows >= (whole + 1) * kBytes;
    if (has_room) sum = Dot::Add(sum, LoadWords(windows + whole * kBytes), last);
    auto total = static_cast<uint32_t>(hn::GetLane(hn::SumOfLanes(d, sum)));
    for (int64_t k = has_room ? depth : whole * kTerms; k < depth; ++k)
      total += reinterpret_cast<const Left*>(windows)[k];
    sums[row] = static_cast<int32_t>(total);
  }
}

template <class Dot>
void MultiplyCell(ByteCell& cell) {
  const ByteLayer& layer = cell.layer;
  const Block& block = cell.block;
  const int64_t depth = layer.matrices.depth;
  const std::byte* left = cell.scratch + kWindowsOffset;
  if (layer.in_place) {
    left = reinterpret_cast<const std::byte*>(cell.operands.x) + block.row * layer.left_step +
           cell.group * depth;
  } else if (!std::exchange(cell.has_windows, true)) {
    GatherWindows<typename Dot::Left>(cell, cell.scratch + kWindowsOffset);
  }

  const Panel panel(cell);
  const bool direct = !layer.shape.scales && panel.width == block.columns;
  const int64_t sum_step = direct ? layer.shape.filters() : panel.width;
  auto* sums = reinterpret_cast<int32_t*>(direct ? cell.operands.y : cell.scratch);
  if (direct) sums += block.row * sum_step + block.column;
  if (panel.has_zeros) {
    auto* window_sums = reinterpret_cast<int32_t*>(cell.scratch + kWindowSumsOffset);
    if (!std::exchange(cell.has_window_sums, true))
      SumWindows<Dot>(left, layer.left_step, block.rows, depth, window_sums);
    for (int64_t row = 0; row < block.rows; ++row) {
      for (int64_t column = 0; column < panel.width; column += kWordLanes) {
        hn::StoreU(panel.Start(column, hn::Set(WordTag(), window_sums[row])), WordTag(),
                   sums + row * sum_step + column);
      }
    }
  }

  Finisher finisher(cell, panel.width);
  int64_t finished = 0;
  const int64_t steps = DivideRoundingUp(depth, Dot::kDepth);
  const int64_t right_step = panel.width * Dot::kDepth;
  const int64_t chunk =
      block.rows <= kTileRows ? steps : EvenLength(steps, kChunkBytes / right_step);
  for (int64_t first = 0; first < steps; first += chunk) {
    const int64_t count = std::min(chunk, steps - first);
    const int8_t* right = panel.weights + first * right_step;
    const bool last = first + count == steps;
    const bool begun = first > 0 || panel.has_zeros;
    for (int64_t column = 0; column < panel.width; column += kTileVectors * kWordLanes) {
      finished = RunRows<Dot>(
          {left + first * sizeof(int32_t), layer.left_step, right + column * Dot::kDepth,
           right_step, count, (begun ? sums : panel.starts) + column, begun ? sum_step : 0,
           sums + column, sum_step, right + count * right_step, right + 2 * count * right_step,
           last && layer.shape.scales && block.columns == kBytePanel ? &finisher : nullptr},
          block.rows, std::min<int64_t>(kTileVectors, (panel.width - column) / kWordLanes),
          layer.shape.levels.has_value(),
          column == 0 && last ? cell.wanted : absl::Span<const Footprint>());
    }
  }
  if (!direct && finished < block.rows)
    finisher.FromMemory(sums + finished * sum_step, block.rows - finished);
}

template <class Dot>
constexpr ByteLoops kByteLoops = {
    kWordLanes,     Dot::kDepth,       std::is_signed_v<typename Dot::Left>,
    PackPanel<Dot>, MultiplyCell<Dot>, DepthwiseCell<Dot>::Run};

const ByteLoops* NativeByteLoops(bool dots) {
  static const bool kHasDots = HasByteDot();
  return dots && kHasDots ? &kByteLoops<ByteDot> : &kByteLoops<WideDot>;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(NativeByteLoops);

const ByteLoops& FindByteLoops(bool dots) { return *HWY_DYNAMIC_DISPATCH(NativeByteLoops)(dots); }

}  // namespace flatgrad::kernels
#endif
