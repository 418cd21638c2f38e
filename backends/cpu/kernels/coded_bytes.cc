// The product of a coded matrix with floats that are rounded to bytes, block by block. The sums
// within a run of rows are exact, and are scaled and added up in float32.
#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/coded_matrix.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/coded_bytes.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/byte_dots-inl.h"
#include "backends/cpu/kernels/coded_cursor-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

#if HWY_TARGET != HWY_SCALAR

constexpr int64_t kUnit = Coding::kRowUnit;
constexpr int kHalfTile = kTileRows / 2;

// The rows of a block that share their scales are summed in runs of at most `longest`. Calls
// visit(begin, end, place) for each, where `place` is that of its first row among those.
template <typename Visit>
HWY_INLINE void ForRuns(const CodedBlock& b, int64_t longest, const Visit& visit) {
  const int64_t rows = RoundUp(b.block.rows, kUnit);
  const int64_t block = b.coding.block;
  for (int64_t begin = 0, place = b.block.row % block; begin < rows;) {
    const int64_t count = std::min({longest, block - place, rows - begin});
    visit(begin, begin + count, place);
    begin += count;
    place = place + count == block ? 0 : place + count;
  }
}

struct Factors {
  float scale;
  float sum;  // Of the bytes, which the zero point multiplies.
};

// The rows of one tile. Their bytes take turns by kUnit, and their factors by run, so that the
// tile's loop finds them all from two pointers.
struct RoundedRows {
  int8_t* bytes;
  Factors* factors;
  int64_t count;
};

// Puts the largest size in each run's block in the place of its scale.
HWY_INLINE void FindLargest(const float* a, const CodedBlock& b, int64_t longest, Factors* factors,
                            int64_t step) {
  const Floats d;
  const int64_t depth = b.block.rows;
  const int64_t block = b.coding.block;
  float largest = 0;
  ForRuns(b, longest, [&](int64_t begin, int64_t /*end*/, int64_t place) HWY_ATTR {
    if (place == 0 || begin == 0) {
      // As integers, the sizes of floats keep their order, and a NaN is the greatest.
      auto sizes = hn::Zero(WordTag());
      const auto meet = [&](Vector x) HWY_ATTR {
        sizes = hn::Max(sizes, hn::BitCast(WordTag(), hn::Abs(x)));
      };
      const int64_t last = std::min(depth, begin + block - place);
      int64_t k = begin;
      for (; k + kLanes <= last; k += kLanes) meet(hn::LoadU(d, a + k));
      if (k < last) meet(LoadPartial(d, a + k, last - k));
      largest = hn::GetLane(hn::BitCast(d, hn::MaxOfLanes(WordTag(), sizes)));
    }
    factors->scale = largest;
    factors += step;
  });
}

// A mask takes from a word the codes that have the same place in their bytes, so the bytes that
// meet those are put side by side.
template <int kBits>
constexpr std::array<int8_t, kUnit> kOrder = [] {
  constexpr int kPerByte = 8 / kBits;
  std::array<int8_t, kUnit> order{};
  for (int i = 0; i < kUnit; ++i) {
    order[i] =
        static_cast<int8_t>((i & -4 * kPerByte) + i % 4 * kPerByte + (i / 4 & (kPerByte - 1)));
  }
  return order;
}();

// In three passes, none of which waits for its own results. Stores of bytes may alias anything, so
// the operands are copies.
template <int kBits>
HWY_NOINLINE void RoundRow(const float* a, const CodedBlock b, int64_t longest,
                           const RoundedRows to, int64_t row) {
  const Floats d;
  const int64_t depth = b.block.rows;
  Factors* factors = to.factors + row;
  FindLargest(a, b, longest, factors, to.count);
  HWY_ALIGN float tail[kUnit] = {};
  const int64_t whole = depth & -kUnit;
  std::copy(a + whole, a + depth, tail);
  int8_t* bytes = to.bytes + row * kUnit;
  ForRuns(b, longest, [&](int64_t begin, int64_t end, int64_t /*place*/) HWY_ATTR {
    const float largest = factors->scale;
    const auto inverse = hn::Set(d, largest > 1e-30F ? 127 / largest : 0);
    auto sums = hn::Zero(WordTag());
    for (int64_t k = begin; k < end; k += kUnit, bytes += to.count * kUnit) {
      const float* from = k < whole ? a + k : tail;
      FLATGRAD_UNROLL
      for (int64_t i = 0; i < kUnit; i += kLanes) {
        const auto levels = hn::NearestInt(hn::Mul(hn::LoadU(d, from + i), inverse));
        const hn::Rebind<int8_t, Floats> narrow;
        hn::StoreU(hn::DemoteTo(narrow, levels), narrow, bytes + i);
        sums = hn::Add(sums, levels);
      }
    }
    *factors = {largest / 127, static_cast<float>(hn::GetLane(hn::SumOfLanes(WordTag(), sums)))};
    factors += to.count;
  });
  const hn::FixedTag<int8_t, kUnit> unit;
  const auto order = hn::LoadU(unit, kOrder<kBits>.data());
  for (int8_t* some = to.bytes + row * kUnit; kBits < 8 && some < bytes; some += to.count * kUnit) {
    hn::StoreU(hn::TableLookupBytes(hn::LoadU(unit, some), order), unit, some);
  }
}

// The part of the result that one tile gives.
struct Corner {
  float* data;
  int64_t row_step;
  int64_t rows;
  int64_t columns;
  bool accumulate;
};

template <class Dot, int kBits, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const RoundedRows& a, const CodedBlock& b, int64_t column,
                               const Corner& c) {
  constexpr int kPerByte = 8 / kBits;
  const Floats d;
  const Coding& coding = b.coding;
  const auto mask = hn::Set(WordTag(), static_cast<int32_t>(0x01010101U * ((1U << kBits) - 1)));
  const int64_t head_bytes = coding.HeadBytes();
  const DType dtype = coding.factors;
  const bool one_zero = coding.zero_point.has_value();
  const float zero_point = coding.zero_point.value_or(0);
  const int64_t done = b.block.row % coding.block;  // Of the rows that share the first scale.
  // Between two blocks, it stands before the next one's scales.
  Cursor<kVectors> cursor(b, column, coding.BytesBefore(b.block.row - done));
  if (done > 0) cursor.at += head_bytes + done * coding.RowBytes();
  const Factors* factors = a.factors;
  const int8_t* left = a.bytes;
  HWY_ALIGN float totals[kRows * std::max(kPanel, kVectors * kLanes)];
  RegisterTile<float, kRows, kVectors>().Store(totals, kPanel);
  ForRuns(b, Dot::kLongestRun, [&](int64_t begin, int64_t end, int64_t place) HWY_ATTR {
    if (place == 0) {
      cursor.Prefetch();
      cursor.at += head_bytes;
    }
    RegisterTile<int32_t, kRows, kVectors> tile;
    for (int64_t k = begin; k < end; k += kUnit, left += kRows * kUnit) {
      FLATGRAD_UNROLL
      for (int quad = 0; quad < kUnit / 4; ++quad) {
        const int64_t offset = quad / kPerByte * kWordRowBytes;
        if (quad % kPerByte == 0) cursor.Prefetch(offset);
        Words codes[kVectors];
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          codes[v] = hn::LoadU(WordTag(), cursor.template Of<int32_t>(v, offset));
          if constexpr (kPerByte == 1) continue;
          codes[v] = hn::And(hn::ShiftRightSame(codes[v], quad % kPerByte * kBits), mask);
        }
        FLATGRAD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          int32_t four = 0;
          std::memcpy(&four, left + r * kUnit + quad * 4, 4);
          FLATGRAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            tile.sums[r][v] = Dot::Add(tile.sums[r][v], codes[v], hn::Set(WordTag(), four));
          }
        }
      }
      cursor.at += kUnit / 4 / kPerByte * kWordRowBytes;
    }
    const int64_t head = -head_bytes - (place + end - begin) * (kStrip * kBits / 8);
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto scales = cursor.Factors(dtype, v, head);
      const auto zeros =
          one_zero ? hn::Set(d, zero_point) : cursor.Factors(dtype, v, head + head_bytes / 2);
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* total = totals + r * kPanel + v * kLanes;
        const auto sum = hn::NegMulAdd(zeros, hn::Set(d, factors[r].sum),
                                       hn::ConvertTo(d, Dot::Total(tile.sums[r][v])));
        hn::Store(
            hn::MulAdd(sum, hn::Mul(scales, hn::Set(d, factors[r].scale)), hn::Load(d, total)), d,
            total);
      }
    }
    factors += kRows;
  });
  MoveRows(totals, c.rows, kVectors == 1 ? c.columns : kVectors * kLanes, c.data, c.row_step,
           c.accumulate);
}

template <class Dot, int kBits, int kVectors>
constexpr decltype(&MultiplyTile<Dot, kBits, 1, 1>) kTiles[] = {
    MultiplyTile<Dot, kBits, 1, kVectors>, MultiplyTile<Dot, kBits, kHalfTile, kVectors>,
    MultiplyTile<Dot, kBits, kTileRows, kVectors>};

template <class Dot, int kBits>
void MultiplyBytes(const Matrix<float>& a, int64_t rows, const CodedBlock& b, float* c,
                   int64_t c_row_step, bool accumulate, float* room) {
  const int64_t depth = RoundUp(b.block.rows, kUnit);
  // A tile that has fewer rows is filled up with repeats.
  const auto tile_at = [&](int64_t row) {
    auto* bytes = reinterpret_cast<int8_t*>(room + row * depth / 2);
    const int64_t count = rows - row > kHalfTile ? kTileRows : rows - row > 1 ? kHalfTile : 1;
    return RoundedRows{bytes, reinterpret_cast<Factors*>(bytes + count * depth), count};
  };
  for (int64_t row = 0; row < rows; row += kTileRows) {
    const RoundedRows tile = tile_at(row);
    for (int64_t r = 0; r < tile.count; ++r) {
      RoundRow<kBits>(a.From(std::min(row + r, rows - 1), 0).data, b, Dot::kLongestRun, tile, r);
    }
  }
  for (int64_t j = 0, count = 0; j < b.block.columns; j += count) {
    const int vectors =
        NextTileVectors(b.block.columns - j, rows == 1 ? kRowVectors : kTileVectors);
    count = std::min(vectors * kLanes, b.block.columns - j);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      const RoundedRows tile = tile_at(row);
      const int height = tile.count == 1 ? 0 : tile.count == kHalfTile ? 1 : 2;
      const auto multiply = vectors == 1              ? kTiles<Dot, kBits, 1>[height]
                            : vectors == kTileVectors ? kTiles<Dot, kBits, kTileVectors>[height]
                                                      : MultiplyTile<Dot, kBits, 1, kRowVectors>;
      multiply(tile, b, b.block.column + j,
               {c + row * c_row_step + j, c_row_step, std::min(tile.count, rows - row), count,
                accumulate});
    }
  }
}

CodedByteProduct ByteProductFor(const Coding& coding) {
  if constexpr (!Keeps("ops/primitives/unblock.h")) return nullptr;
  if constexpr (ByteDot::kDepth == 4) {
    // Arm's dot product takes both operands as signed, which codes of 8 bits are not.
    if constexpr (std::is_unsigned_v<ByteDot::Left>) {
      if (HasByteDot() && coding.bits == 8) return MultiplyBytes<ByteDot, 8>;
    }
    if (HasByteDot() && coding.bits == 4) return MultiplyBytes<ByteDot, 4>;
    if (HasByteDot() && coding.bits == 2) return MultiplyBytes<ByteDot, 2>;
  }
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  if (coding.bits == 4) return MultiplyBytes<NibbleDot, 4>;
#endif
  return nullptr;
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
