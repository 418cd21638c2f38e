#include "backends/cpu/kernels/chunk_loops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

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

using Product = IndexedProduct<float>;

template <bool kPairs>
HWY_INLINE hn::Mask<Bits> IsZero(hn::Vec<Floats> words) {
  if constexpr (!kPairs) return hn::RebindMask(Bits(), hn::Eq(words, hn::Zero(Floats())));
  return hn::Eq(hn::And(hn::BitCast(Bits(), words), hn::Set(Bits(), 0x7FFF7FFF)), hn::Zero(Bits()));
}

// The mask of a row whose words are adjacent.
template <bool kPairs>
HWY_INLINE uint64_t MaskOf(const float* row, int64_t depth) {
  uint64_t zeros = 0;
  const auto add = [&](int64_t k, hn::Vec<Floats> words) HWY_ATTR {
    // As wide as what is stored, or the load would wait for the store to reach the cache.
    std::conditional_t<(kWords > 8), uint16_t, uint8_t> bits[8];
    hn::StoreMaskBits(Bits(), IsZero<kPairs>(words), reinterpret_cast<uint8_t*>(bits));
    zeros |= uint64_t{bits[0]} << k;
  };
  if (HWY_LIKELY(depth == kChunkWords)) {
    FLATGRAD_UNROLL
    for (int64_t k = 0; k < kChunkWords; k += kWords) add(k, hn::LoadU(Floats(), row + k));
    return ~zeros;
  }
  for (int64_t k = 0; k < depth; k += kWords) add(k, LoadSpaced(Floats(), row + k, 1, depth - k));
  return ~zeros & ((uint64_t{1} << depth) - 1);
}

// The masks of a vector of rows that are adjacent.
template <bool kPairs>
void MaskAcross(const Product& product, int64_t first, uint64_t* masks) {
  const float* a = product.a + product.a_rows[first];
  HWY_ALIGN uint32_t halves[2][kWords];
  for (int64_t half = 0; half < 2; ++half) {
    auto mask = hn::Zero(Bits());
    auto bit = hn::Set(Bits(), 1);
    for (int64_t k = 32 * half; k < std::min(product.depth, 32 * half + 32); ++k) {
      const auto zero = IsZero<kPairs>(hn::LoadU(Floats(), a + product.a_depths[k]));
      mask = hn::Or(mask, hn::IfThenZeroElse(zero, bit));
      bit = hn::Add(bit, bit);
    }
    hn::Store(mask, Bits(), halves[half]);
  }
  for (int64_t i = 0; i < kWords; ++i) masks[i] = halves[0][i] | uint64_t{halves[1][i]} << 32;
}

// A row's mask is made while the row before it is multiplied.
template <bool kPairs, int kVectors>
HWY_NOINLINE void MultiplyRows(const Product& shared, uint64_t* masks) {
  constexpr int64_t kFetchRows = 2;
  const Product product = shared;  // No store can change a copy.
  const Floats d;
  const int64_t last_lanes = product.columns - (kVectors - 1) * kWords;
  const int64_t word_step = product.a_depths[1];
  int64_t b_bytes = product.b_step * int64_t{sizeof(float)};
  asm("" : "+r"(b_bytes));  // Or else GCC multiplies in two steps.
  const auto mask_of = [&](int64_t row) HWY_ATTR {
    if (masks == nullptr) return MaskOf<kPairs>(product.a + product.a_rows[row], product.depth);
    if (row % kWords == 0) MaskAcross<kPairs>(product, row, masks);
    return masks[row % kWords];
  };
  uint64_t next = mask_of(0);
  for (int64_t row = 0; row < product.rows; ++row) {
    uint64_t mask = next;
    if (row + 1 < product.rows) next = mask_of(row + 1);
    if (row % kFetchRows == 0) product.fetching->Step(kFetchRows);
    const float* a = product.a + product.a_rows[row];
    RegisterTile<float, 1, kVectors> tile;
    // Every instruction in this loop counts, so adjacent words have a copy of their own.
    const auto add_words = [&](auto a_step) HWY_ATTR {
      for (; mask != 0; mask &= mask - 1) {
        const uint64_t k = hwy::Num0BitsBelowLS1Bit_Nonzero64(mask);
        const auto left = hn::Set(d, a[k * a_step]);
        const auto* b = reinterpret_cast<const float*>(
            reinterpret_cast<const std::byte*>(product.b) + k * b_bytes);
        asm("" : "+r"(b));  // Intel splits a multiply-add whose address has an index.
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          tile.sums[0][v] =
              AddProducts<kPairs>(left, hn::LoadU(d, b + v * kWords), tile.sums[0][v]);
        }
      }
    };
    masks == nullptr ? add_words(std::integral_constant<int, 1>()) : add_words(word_step);
    float* to = product.c + product.c_rows[row];
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v, to += kWords) {
      const auto sum = tile.sums[0][v];
      if (v + 1 < kVectors || last_lanes == kWords) {
        hn::StoreU(hn::Add(sum, product.accumulate ? hn::LoadU(d, to) : hn::Zero(d)), d, to);
      } else {
        StorePartial(hn::Add(sum, LoadPartial(d, to, product.accumulate ? last_lanes : 0)), d, to,
                     last_lanes);
      }
    }
  }
}

// This also brings the chunk of b into the L1 cache.
template <bool kPairs>
bool IsFinite(const Product& product) {
  const Floats d;
  RegisterTile<float, 1, kChunkVectors> zeros;
  const float* b = product.b;
  for (int64_t k = 0; k < product.depth; ++k, b += product.b_step) {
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

// Whether a few of the rows have enough zeros. Time counts vector multiply-adds. A word on its own
// costs some more than its vectors, and no less than the latency of its sums. That leaves a tenth
// to spare on Zen 5, for cores with slower loads.
template <bool kPairs>
bool GainsBySkipping(const Product& product, int64_t vectors, uint64_t* masks) {
  int64_t rows = 0;
  int64_t nonzeros = 0;
  if (masks != nullptr) MaskAcross<kPairs>(product, 0, masks);
  const int64_t step = masks != nullptr ? 1 : product.rows / 8 | 1;
  for (int64_t row = 0; row < product.rows && (masks == nullptr || row < kWords);
       row += step, ++rows) {
    nonzeros += std::popcount(masks != nullptr
                                  ? masks[row]
                                  : MaskOf<kPairs>(product.a + product.a_rows[row], product.depth));
  }
  const int64_t saved =
      rows * product.depth * vectors - nonzeros * std::max<int64_t>(vectors + 3, kPairs ? 12 : 7);
  return saved * product.rows > rows * product.depth * vectors;  // What IsFinite takes.
}

template <bool kPairs>
bool MultiplyNonzeros(const Product& product, bool transposed) {
  static constexpr std::array kByVectors = {
      MultiplyRows<kPairs, 3>, MultiplyRows<kPairs, 4>, MultiplyRows<kPairs, 5>,
      MultiplyRows<kPairs, 6>, MultiplyRows<kPairs, 7>, MultiplyRows<kPairs, kChunkVectors>};
  const int64_t vectors = DivideRoundingUp(product.columns, kWords);
  const int64_t index = vectors + std::ssize(kByVectors) - 1 - kChunkVectors;
  uint64_t room[kWords];
  uint64_t* masks = transposed ? room : nullptr;
  if (index < 0 || !GainsBySkipping<kPairs>(product, vectors, masks) || !IsFinite<kPairs>(product))
    return false;
  product.fetching->SpreadOver(product.rows, kMostRowLines);
  kByVectors[index](product, masks);
  return true;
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

ChunkLoops Loops(bool pairs) {
  if (pairs) return {MultiplyNonzeros<kHasPairs>, Stack<kHasPairs>};
  return {MultiplyNonzeros<false>, Stack<false>};
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

Chunks::Chunks(bool pairs)
    : ChunkLoops(HWY_DYNAMIC_DISPATCH(Loops)(pairs)),
      word_size_(pairs ? 2 : 1),
      tiles_(pairs ? FindIndexedPairLoops() : FindIndexedLoops()) {}

void Chunks::Multiply(IndexedProduct<float> product, bool transposed) const {
  if (multiply_nonzeros(product, transposed)) return;
  const int64_t columns = product.columns;
  const int64_t width = EvenLength(columns, blocks_.panel_columns, blocks_.lanes);
  const int64_t panels = DivideRoundingUp(columns, width);
  product.fetching->SpreadOver(panels * product.rows, kMostRowLines);
  for (int64_t panel = 0; panel < panels; ++panel, product.b += width, product.c += width) {
    product.columns = Piece(columns, width, panel).size();
    tiles_.multiply(product);
  }
}

}  // namespace flatgrad::kernels
#endif
