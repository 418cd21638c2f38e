#include "backends/cpu/kernels/chunk_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/chunk_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/gemm_pairs-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
using Bits = hn::ScalableTag<uint32_t>;
constexpr int64_t kWords = kLanesOf<float>;  // In a vector.

template <bool kPairs, class V>
HWY_INLINE V AddProducts(V a, V b, V sums) {
  if constexpr (kPairs) {
    return AddPairProducts(a, b, sums);
  } else {
    return hn::MulAdd(a, b, sums);
  }
}

template <bool kPairs>
HWY_INLINE auto IsZero(hn::Vec<Floats> words) {
  const auto magnitudes = hn::Set(Bits(), kPairs ? 0x7FFF7FFF : 0x7FFFFFFF);
  return hn::Eq(hn::And(hn::BitCast(Bits(), words), magnitudes), hn::Zero(Bits()));
}

HWY_INLINE void RunErrands(Errands& errands, int64_t count) {
  while (count > 0 && !errands.empty()) {
    const Errands::Lines lines = errands.Take(count);
    for (int64_t i = 0; i < lines.count; ++i) {
      __builtin_prefetch(lines.first + i * lines.step_bytes, 0, 2);
    }
    count -= lines.count;
  }
}

// Adding +0 makes a sum that underflowed to -0 the same whether or not zeros were skipped.
template <int kVectors>
HWY_INLINE void StoreRow(const hn::Vec<Floats> (&sums)[kVectors], float* to, int64_t last_lanes,
                         bool accumulate) {
  const Floats d;
  FLATGRAD_UNROLL
  for (int v = 0; v < kVectors; ++v, to += kWords) {
    if (v + 1 < kVectors || last_lanes == kWords) {
      hn::StoreU(hn::Add(sums[v], accumulate ? hn::LoadU(d, to) : hn::Zero(d)), d, to);
    } else {
      StorePartial(hn::Add(sums[v], LoadPartial(d, to, accumulate ? last_lanes : 0)), d, to,
                   last_lanes);
    }
  }
}

template <bool kPairs, int kVectors>
HWY_NOINLINE void MultiplyNonzeros(const ChunkProduct& shared) {
  constexpr int64_t kErrandRows = 2;
  const ChunkProduct product = shared;  // No store can change a copy.
  const Floats d;
  const int64_t last_lanes = product.columns - (kVectors - 1) * kWords;
  const float* a = product.a.data;
  for (int64_t row = 0; row < product.rows; ++row, a += product.a.steps.row) {
    if (row % kErrandRows == 0) RunErrands(*product.errands, kErrandRows * product.errand_lines);
    RegisterTile<float, 1, kVectors> tile;
    for (uint64_t mask = product.masks[row]; mask != 0; mask &= mask - 1) {
      const int64_t k = std::countr_zero(mask);
      const auto left = hn::Set(d, a[k * product.a.steps.column]);
      const float* b = product.b + k * product.b_step;
      asm("" : "+r"(b));  // Intel splits a multiply-add whose address has an index.
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        tile.sums[0][v] = AddProducts<kPairs>(left, hn::LoadU(d, b + v * kWords), tile.sums[0][v]);
      }
    }
    StoreRow(tile.sums[0], product.c + product.c_rows[row], last_lanes, product.accumulate);
  }
}

// Up to kRows rows from `first`, in the kVectors from `column`.
template <bool kPairs, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const ChunkProduct& product, int64_t first, int64_t column) {
  RegisterTile<float, kRows, kVectors, kPairs> tile;
  tile.Accumulate(product.a.From(first, 0).data, product.a.steps.row, product.a.steps.column,
                  product.b + column, product.b_step, product.words);
  const int64_t last_lanes = std::min(kWords, product.columns - column - (kVectors - 1) * kWords);
  const int64_t count = product.rows - first;
  const int64_t* c_rows = product.c_rows + first;
  float* c = product.c + column;
  const bool accumulate = product.accumulate;
  FLATGRAD_UNROLL
  for (int r = 0; r < kRows; ++r) {
    if (r < count) StoreRow(tile.sums[r], c + c_rows[r], last_lanes, accumulate);
  }
}

template <bool kPairs, int... kIndex>
void MultiplyAll(const ChunkProduct& product, std::integer_sequence<int, kIndex...> /*vectors*/) {
  static_assert(kTileRows <= kSpareRows + 1);
  static constexpr std::array kTall = {&MultiplyTile<kPairs, kTileRows, kIndex + 1>...};
  static constexpr std::array kShort = {&MultiplyTile<kPairs, kTileRows / 2, kIndex + 1>...};
  for (int64_t row = 0; row < product.rows; row += kTileRows) {
    const auto& tiles = product.rows - row > kTileRows / 2 ? kTall : kShort;
    for (int64_t column = 0; column < product.columns; column += kPanelColumns<float>) {
      RunErrands(*product.errands,
                 product.errand_lines * kTileRows * kTileVectors /
                     (product.columns > kPanelColumns<float> ? kChunkVectors : kTileVectors));
      const int64_t vectors = DivideRoundingUp(product.columns - column, kWords);
      tiles[std::min<int64_t>(vectors, kTileVectors) - 1](product, row, column);
    }
  }
}

// This also brings the chunk of b into the L1 cache.
template <bool kPairs>
bool IsFinite(const ChunkProduct& product) {
  const Floats d;
  RegisterTile<float, 1, kChunkVectors> zeros;
  const float* b = product.b;
  for (int64_t k = 0; k < product.words; ++k, b += product.b_step) {
    FLATGRAD_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) {
      if (v * kWords >= product.columns) break;
      zeros.sums[0][v] =
          AddProducts<kPairs>(hn::Zero(d), hn::LoadU(d, b + v * kWords), zeros.sums[0][v]);
    }
  }
  auto all = zeros.sums[0][0];
  FLATGRAD_UNROLL
  for (int v = 1; v < kChunkVectors; ++v) all = hn::Add(all, zeros.sums[0][v]);
  return hn::AllFalse(d, hn::IsNaN(all));
}

template <bool kPairs, int... kIndex>
constexpr auto ListByVectors(std::integer_sequence<int, kIndex...> /*vectors*/) {
  return std::array{&MultiplyNonzeros<kPairs, kIndex + 1>...};
}

// Counts time in vector multiply-adds. A word on its own costs 3 more than its vectors, and no less
// than the latency of its sums. That leaves a tenth to spare on Zen 5, for cores with slower loads.
template <bool kPairs>
void Multiply(const ChunkProduct& product) {
  static constexpr auto kSkipping =
      ListByVectors<kPairs>(std::make_integer_sequence<int, kChunkVectors>());
  const int64_t vectors = DivideRoundingUp(product.columns, kWords);
  int64_t nonzeros = 0;
  for (int64_t row = 0; row < product.rows; ++row) nonzeros += std::popcount(product.masks[row]);
  const int64_t skipping =
      nonzeros * std::max<int64_t>(vectors + 3, kPairs ? 12 : 7) + product.words * vectors;
  if (skipping < product.rows * product.words * vectors && IsFinite<kPairs>(product)) {
    return kSkipping[vectors - 1](product);
  }
  MultiplyAll<kPairs>(product, std::make_integer_sequence<int, kTileVectors>());
}

// Up to one chunk of a row. Returns its mask.
template <bool kPairs>
HWY_INLINE uint64_t GatherRow(const float* from, int64_t count, float* to) {
  const Floats d;
  uint64_t mask = 0;
  FLATGRAD_UNROLL
  for (int64_t k = 0; k < kChunkWords; k += kWords) {
    const int64_t at = kPairs ? 2 * k : k;
    if (at >= count) break;
    auto words = LoadSpaced(d, from + at, 1, count - at);
    if constexpr (kPairs) {
      words = PairAlong(words, LoadSpaced(d, from + at + kWords, 1, count - at - kWords));
    }
    hn::StoreU(words, d, to + k);
    uint16_t bits[4] = {};
    hn::StoreMaskBits(Bits(), hn::Not(IsZero<kPairs>(words)), reinterpret_cast<uint8_t*>(bits));
    mask |= uint64_t{bits[0]} << k;
  }
  return mask;
}

template <bool kPairs>
void Gather(const Matrix<float>& x, int64_t rows, int64_t depth, float* words, uint64_t* masks,
            int64_t step) {
  constexpr int64_t kWhole = kPairs ? 2 * kChunkWords : kChunkWords;
  const float* from = x.data;
  const int64_t row_step = x.steps.row;
  for (int64_t row = 0; row < rows; ++row, from += row_step) {
    int64_t k = 0;
    int64_t index = row;
    for (; k + kWhole <= depth; k += kWhole, index += step) {
      masks[index] = GatherRow<kPairs>(from + k, kWhole, words + index * kChunkWords);
    }
    if (k < depth)
      masks[index] = GatherRow<kPairs>(from + k, depth - k, words + index * kChunkWords);
  }
}

template <bool kPairs, class D = Floats>
void Stack(const Matrix<float>& x, int64_t depth, int64_t columns, float* words, int64_t step) {
  if constexpr (kPairs) {
    RoundAcrossRows<D>(x, depth, columns, words, step);
  } else {
    const float* from = x.data;
    const int64_t row_step = x.steps.row;
    for (int64_t k = 0; k < depth; ++k, from += row_step, words += step) {
      for (int64_t j = 0; j < columns; j += kWords) {
        hn::StoreU(LoadSpaced(D(), from + j, 1, columns - j), D(), words + j);
      }
    }
  }
}

template <bool kPairs>
void MaskColumns(const float* words, int64_t step, int64_t depth, int64_t columns,
                 uint64_t* masks) {
  for (int64_t column = 0; column < columns; column += kWords) {
    HWY_ALIGN uint32_t halves[2][kWords];
    for (int64_t half = 0; half < 2; ++half) {
      auto mask = hn::Zero(Bits());
      auto bit = hn::Set(Bits(), 1);
      for (int64_t k = 32 * half; k < std::min(depth, 32 * half + 32); ++k) {
        const auto zero = IsZero<kPairs>(hn::LoadU(Floats(), words + k * step + column));
        mask = hn::Or(mask, hn::IfThenZeroElse(zero, bit));
        bit = hn::Add(bit, bit);
      }
      hn::Store(mask, Bits(), halves[half]);
    }
    for (int64_t i = 0; i < kWords; ++i) {
      masks[column + i] = halves[0][i] | uint64_t{halves[1][i]} << 32;
    }
  }
}

template <bool kPairs>
constexpr ChunkLoops kLoops = {kPairs ? 2 : 1, Multiply<kPairs>, Gather<kPairs>, Stack<kPairs>,
                               MaskColumns<kPairs>};

const ChunkLoops* Loops(bool pairs) { return pairs ? &kLoops<kHasPairs> : &kLoops<false>; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

const ChunkLoops& FindChunkLoops(bool pairs) { return *HWY_DYNAMIC_DISPATCH(Loops)(pairs); }

}  // namespace flatgrad::kernels
#endif
