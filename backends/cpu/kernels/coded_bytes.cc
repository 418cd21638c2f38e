// The product of a coded matrix with floats that are rounded to bytes, block by block. The sums
// within a block are exact, and are scaled and added up in float32.
#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/coded_matrix.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/coded_bytes.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/byte_dots-inl.h"
#include "backends/cpu/kernels/gemm_pack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR

using Floats = hn::ScalableTag<float>;

constexpr int64_t kLanes = kLanesOf<float>;
constexpr int64_t kStrip = Coding::kStripColumns;
constexpr int64_t kUnit = Coding::kRowUnit;
constexpr int64_t kPanel = kPanelColumns<float>;
constexpr int64_t kMaxRows = GemmGeometry::kLeftRows;
constexpr int kHalfTile = kTileRows / 2;

// Calls visit(begin, end) for each run of the block's rows that share their scales.
template <typename Visit>
HWY_INLINE void ForRuns(const CodedBlock& b, const Visit& visit) {
  const int64_t rows = RoundUp(b.block.rows, kUnit);
  int64_t end = b.coding.block - b.block.row % b.coding.block;
  for (int64_t begin = 0; begin < rows; begin = end, end += b.coding.block) {
    visit(begin, std::min(end, rows));
  }
}

struct Factors {
  float scale;
  float sum;  // Of the bytes, which the zero point multiplies.
};

struct RoundedRows {
  int8_t* bytes;
  int64_t row_bytes;
  Factors* factors;  // kMaxRows for each run.
};

// A mask takes from a word the codes that have the same place in their bytes, so the bytes that
// meet those are put side by side.
void RoundRow(const float* a, const CodedBlock& b, int8_t* bytes, Factors* factors) {
  const Floats d;
  const hn::FixedTag<int8_t, kUnit> unit;
  HWY_ALIGN int8_t order[kUnit];
  const int per_byte = 8 / static_cast<int>(b.coding.bits);
  for (int i = 0; i < kUnit; ++i) {
    order[i] =
        static_cast<int8_t>((i & -4 * per_byte) + i % 4 * per_byte + (i / 4 & (per_byte - 1)));
  }
  const int64_t depth = b.block.rows;
  const auto load = [&](int64_t k)
                        HWY_ATTR { return LoadUpTo(d, a + k, std::max<int64_t>(depth - k, 0)); };
  ForRuns(b, [&](int64_t begin, int64_t end) HWY_ATTR {
    // As integers, the sizes of floats keep their order, and a NaN is the greatest.
    auto sizes = hn::Zero(WordTag());
    for (int64_t k = begin; k < end; k += kLanes) {
      sizes = hn::Max(sizes, hn::BitCast(WordTag(), hn::Abs(load(k))));
    }
    const float largest = hn::GetLane(hn::BitCast(d, hn::MaxOfLanes(WordTag(), sizes)));
    const auto inverse = hn::Set(d, largest > 1e-30F ? 127 / largest : 0);
    auto sums = hn::Zero(WordTag());
    for (int64_t k = begin; k < end; k += kLanes) {
      const auto levels = hn::NearestInt(hn::Mul(load(k), inverse));
      const hn::Rebind<int8_t, Floats> narrow;
      hn::StoreU(hn::DemoteTo(narrow, levels), narrow, bytes + k);
      sums = hn::Add(sums, levels);
    }
    *factors = {largest / 127, static_cast<float>(hn::GetLane(hn::SumOfLanes(WordTag(), sums)))};
    factors += kMaxRows;
  });
  for (int64_t k = 0; k < depth; k += kUnit) {
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(unit, bytes + k), hn::Load(unit, order)), unit,
               bytes + k);
  }
}

// Adds to kRows rows of `totals`, a panel apart.
template <int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const RoundedRows& a, int64_t row, const CodedBlock& b,
                               int64_t column, float* totals) {
  constexpr int64_t kRowBytes = kStrip * 4;
  const Floats d;
  const Coding& coding = b.coding;
  const int64_t strip_bytes = coding.StripBytes();
  const int64_t vector_bytes = kLanes == kStrip ? strip_bytes : kLanes * 4;
  const int bits = static_cast<int>(coding.bits);
  const auto mask = hn::Set(WordTag(), static_cast<int32_t>(0x01010101U * ((1U << bits) - 1)));
  int64_t done = b.block.row % coding.block;  // Of the rows that share the first scale.
  const std::byte* at = b.coded + column / kStrip * strip_bytes + column % kStrip * 4 +
                        coding.BytesBefore(b.block.row - done);
  const Factors* factors = a.factors + row;
  const int8_t* left = a.bytes + row * a.row_bytes;
  const int64_t row_bytes = a.row_bytes;
  ForRuns(b, [&](int64_t begin, int64_t end) HWY_ATTR {
    const std::byte* head = at;
    at += coding.HeadBytes() + std::exchange(done, 0) * coding.RowBytes();
    RegisterTile<int32_t, kRows, kVectors> tile;
    for (int64_t k = begin, shift = 0; k < end; k += 4) {
      Words codes[kVectors];
      const auto shifts = hn::Set(WordTag(), static_cast<int32_t>(shift));
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto* words = reinterpret_cast<const int32_t*>(at + v * vector_bytes);
        codes[v] = hn::And(hn::Shr(hn::LoadU(WordTag(), words), shifts), mask);
      }
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        int32_t four = 0;
        std::memcpy(&four, left + r * row_bytes + k, 4);
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          tile.sums[r][v] = ByteDot::Add(tile.sums[r][v], codes[v], hn::Set(WordTag(), four));
        }
      }
      shift += bits;
      at += shift / 8 * kRowBytes;
      shift &= 7;
    }
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto* heads = reinterpret_cast<const float*>(head + v * vector_bytes);
      const auto scales = hn::LoadU(d, heads);
      const auto zeros =
          coding.zero_point ? hn::Set(d, *coding.zero_point) : hn::LoadU(d, heads + kStrip);
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* total = totals + r * kPanel + v * kLanes;
        const auto sum =
            hn::NegMulAdd(zeros, hn::Set(d, factors[r].sum), hn::ConvertTo(d, tile.sums[r][v]));
        hn::Store(
            hn::MulAdd(sum, hn::Mul(scales, hn::Set(d, factors[r].scale)), hn::Load(d, total)), d,
            total);
      }
    }
    factors += kMaxRows;
  });
}

void MultiplyBytes(const Matrix<float>& a, int64_t rows, const CodedBlock& b, float* c,
                   int64_t c_row_step, bool accumulate, float* room) {
  const int64_t depth = RoundUp(b.block.rows, kUnit);
  const RoundedRows left = {reinterpret_cast<int8_t*>(room), depth,
                            reinterpret_cast<Factors*>(room + kMaxRows * depth / 4)};
  // The last tile is filled up with repeats.
  for (int64_t row = 0; row < RoundUp(rows, kHalfTile); ++row) {
    RoundRow(a.From(std::min(row, rows - 1), 0).data, b, left.bytes + row * depth,
             left.factors + row);
  }
  for (int64_t j = 0, count = 0; j < b.block.columns; j += count) {
    const bool whole = b.block.columns - j >= kPanel;
    count = whole ? kPanel : std::min(kLanes, b.block.columns - j);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      HWY_ALIGN float totals[kTileRows * kPanel] = {};
      const auto tall = whole ? MultiplyTile<kTileRows, kTileVectors> : MultiplyTile<kTileRows, 1>;
      const auto low = whole ? MultiplyTile<kHalfTile, kTileVectors> : MultiplyTile<kHalfTile, 1>;
      (rows - row > kHalfTile ? tall : low)(left, row, b, b.block.column + j, totals);
      MoveRows(totals, std::min<int64_t>(kTileRows, rows - row), count, c + row * c_row_step + j,
               c_row_step, accumulate);
    }
  }
}

// Arm's dot product takes both operands as signed, which codes of 8 bits are not.
CodedByteProduct ByteProductFor(const Coding& coding) {
  const bool fits = coding.bits < 8 || std::is_unsigned_v<ByteDot::Left>;
  return Keeps("ops/primitives/unblock.h") && fits && HasByteDot() ? MultiplyBytes : nullptr;
}

#else
CodedByteProduct ByteProductFor(const Coding& /*coding*/) { return nullptr; }
#endif

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(ByteProductFor);

CodedByteProduct FindCodedByteProduct(const Coding& coding) {
  return HWY_DYNAMIC_DISPATCH(ByteProductFor)(coding);
}

}  // namespace flatgrad::kernels
#endif
