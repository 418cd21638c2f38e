// A panel of packed weights (byte_loops.h): how it is made, and where the sums against it start.

#if defined(FLATGRAD_BYTE_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_PANEL_INL_H_
#undef FLATGRAD_BYTE_PANEL_INL_H_
#else
#define FLATGRAD_BYTE_PANEL_INL_H_
#endif

#include <cstring>

#include "backends/cpu/kernels/byte_dots-inl.h"
#include "backends/cpu/kernels/byte_loops.h"
#include "backends/cpu/kernels/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

inline constexpr int64_t kBytePanel = 4 * kWordLanes;  // As ByteLoops::panel_columns.

// One step of depth, of which the first `terms` exist.
template <int kDepth>
HWY_INLINE void PackStep(const uint8_t* HWY_RESTRICT from, int64_t depth_step, int64_t column_step,
                         int64_t terms, int64_t columns, uint8_t flip, uint8_t* HWY_RESTRICT to) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int term = 0; term < kDepth; ++term) {
      to[column * kDepth + term] =
          term < terms ? from[column * column_step + term * depth_step] ^ flip : 0;
    }
  }
}

template <class Dot>
void PackPanel(const ByteMatrices& matrices, const uint8_t* weights, const uint8_t* zeros,
               int64_t columns, std::byte* panel) {
  constexpr int kDepth = Dot::kDepth;
  using Word = hwy::UnsignedFromSize<kDepth>;
  const WordTag d;
  const int64_t width = RoundUp(columns, kWordLanes);
  const auto [depth, depth_step, column_step] =
      std::array{matrices.depth, matrices.strides[1], matrices.strides[2]};
  const uint8_t flip = matrices.is_signed ? 0 : kSignBit;
  if (columns < width || depth % 4 != 0) std::memset(panel, 0, width * PackedColumnBytes(depth));
  auto* sums = reinterpret_cast<int32_t*>(panel);
  auto* packed = reinterpret_cast<uint8_t*>(sums + 2 * width);
  for (int64_t k = 0; k < depth; k += kDepth) {
    const uint8_t* from = weights + k * depth_step;
    uint8_t* to = packed + k * width;
    if (k + kDepth <= depth && column_step == 1) {
      PackStep<kDepth>(from, depth_step, 1, kDepth, columns, flip, to);
    } else if (k + kDepth <= depth && depth_step == 1) {
      for (int64_t column = 0; column < columns; ++column) {
        Word word;
        std::memcpy(&word, from + column * column_step, kDepth);
        word ^= static_cast<Word>(flip * 0x01010101U);
        std::memcpy(to + column * kDepth, &word, kDepth);
      }
    } else {
      PackStep<kDepth>(from, depth_step, column_step, depth - k, columns, flip, to);
    }
  }
  for (int64_t column = 0; column < columns; ++column)
    sums[width + column] = int{zeros[column * matrices.zero_strides[1]] ^ flip ^ kSignBit} - 128;
  for (int64_t column = 0; column < width; column += kWordLanes) {
    Words sum =
        hn::Mul(hn::LoadU(d, sums + width + column), hn::Set(d, static_cast<int32_t>(-depth)));
    const auto* right = reinterpret_cast<const int8_t*>(packed) + column * kDepth;
    for (int64_t k = 0; k < depth; k += kDepth)
      sum = Dot::Add(sum, hn::Set(d, Dot::kOnes), Dot::LoadRight(right + k * width));
    hn::StoreU(sum, d, sums + column);
  }
}

// A cell's view of its panel.
struct Panel {
  HWY_INLINE explicit Panel(const ByteCell& cell)
      : width(RoundUp(cell.block.columns, kWordLanes)),
        zeros(reinterpret_cast<const int32_t*>(cell.panel) + width),
        weights(reinterpret_cast<const int8_t*>(zeros + width)) {
    const WordTag d;
    const uint8_t zero = cell.operands.zero ^ cell.layer.flip;
    const int x_zero = cell.layer.loops.takes_signed ? (zero ^ kSignBit) - 128 : zero;
    Words any = hn::Zero(d);
    for (int64_t i = 0; i < width; i += kWordLanes) {
      Words start = hn::Mul(hn::LoadU(d, zeros - width + i), hn::Set(d, -x_zero));
      if (const int32_t* bias = cell.operands.bias)
        start = hn::Add(start, LoadUpTo(d, bias + cell.block.column + i, cell.block.columns - i));
      hn::Store(start, d, starts + i);
      any = hn::Or(any, hn::LoadU(d, zeros + i));
    }
    has_zeros = !hn::AllTrue(d, hn::Eq(any, hn::Zero(d)));
  }

  // Where the sums of one vector of columns start, given the sums of x.
  HWY_INLINE Words Start(int64_t column, Words x_sums) const {
    const WordTag d;
    return hn::Sub(hn::Load(d, starts + column), hn::Mul(x_sums, hn::LoadU(d, zeros + column)));
  }

  HWY_ALIGN int32_t starts[kBytePanel];  // The same, unless it has_zeros.
  const int64_t width;                   // Whole vectors.
  const int32_t* const zeros;
  const int8_t* const weights;
  bool has_zeros;
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
