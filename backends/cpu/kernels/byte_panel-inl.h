// A panel of packed weights (byte_loops.h): how it is made, and how the sums against it start and
// end.

#if defined(FLATGRAD_BYTE_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_PANEL_INL_H_
#undef FLATGRAD_BYTE_PANEL_INL_H_
#else
#define FLATGRAD_BYTE_PANEL_INL_H_
#endif

#include <cstring>

#include "backends/cpu/kernels/byte_dots-inl.h"
#include "backends/cpu/kernels/byte_loops.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"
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

// Asks for these rows of what a cell wants.
HWY_INLINE void AskFor(absl::Span<const Footprint> wanted, int64_t first, int64_t rows) {
  for (const Footprint& each : wanted) {
    const std::byte* row = each.data + first * each.row_bytes;
    for (int64_t r = 0; r < rows; ++r, row += each.row_bytes) {
      for (int64_t at = 0; at < each.bytes; at += kAlignmentBytes) {
        if (&each != wanted.data()) {
          __builtin_prefetch(row + at, 0, 2);
        } else {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
          asm("prefetchw %0" : : "m"(row[at]));  // Takes the line from any other core.
#else
          __builtin_prefetch(row + at, 1);
#endif
        }
      }
    }
  }
}

// What one vector of columns' sums stand for.
class Scaling {
 public:
  HWY_INLINE Scaling(const ByteCell& cell, int64_t column)
      : factors_(Load(cell.operands.factors, cell.block, column)),
        shifts_(Load(cell.operands.shifts, cell.block, column)) {}

  HWY_INLINE Floats Steps(const int32_t* sums) const {
    return hn::MulAdd(Converted(sums), factors_, shifts_);
  }
  // Rounded twice, as the lines that it stands for would be.
  HWY_INLINE Floats Value(const int32_t* sums) const {
    return hn::Add(hn::Mul(Converted(sums), factors_), shifts_);
  }

 private:
  static HWY_INLINE Floats Load(ByteOperands::PerFilter numbers, const Block& block,
                                int64_t column) {
    if (numbers.shared) return hn::Set(FloatTag(), *numbers.data);
    return LoadUpTo(FloatTag(), numbers.data + block.column + column, block.columns - column);
  }
  static HWY_INLINE Floats Converted(const int32_t* sums) {
    return hn::ConvertTo(FloatTag(), hn::LoadU(WordTag(), sums));
  }

  Floats factors_;
  Floats shifts_;
};

HWY_INLINE void FinishBytes(const ByteCell& cell, const int32_t* sums, int64_t width, uint8_t* to,
                            int64_t rows) {
  constexpr int64_t kLanes = kWordLanes;
  const Rounder rounder(*cell.layer.shape.levels);
  const auto [filters, columns] = std::array{cell.layer.shape.filters(), cell.block.columns};
  if (width > 2 * kLanes) {
    const int64_t last = width - kLanes;
    const Scaling a(cell, 0), b(cell, kLanes), c(cell, 2 * kLanes), e(cell, last);
    for (; rows > 0; --rows, sums += width, to += filters) {
      rounder.StoreFour(a.Steps(sums), b.Steps(sums + kLanes), c.Steps(sums + 2 * kLanes),
                        e.Steps(sums + last), to, columns);
    }
    return;
  }
  const Scaling a(cell, 0), b(cell, width - kLanes);
  if (filters == width && columns == width) {  // The rows follow one another.
    for (const int64_t several = width == kLanes ? 4 : 2; rows >= several; rows -= several) {
      rounder.StoreFour(a.Steps(sums), b.Steps(sums + kLanes), a.Steps(sums + 2 * kLanes),
                        b.Steps(sums + 3 * kLanes), to);
      sums += kBytePanel;
      to += kBytePanel;
    }
  }
  for (; rows > 0; --rows, sums += width, to += filters) {
    rounder.Store(a.Steps(sums), to, columns);
    if (width > kLanes) rounder.Store(b.Steps(sums + kLanes), to + kLanes, columns - kLanes);
  }
}

// Writes `rows` of the result from `row` on, from dense sums of the panel's width.
HWY_NOINLINE inline void FinishRows(const ByteCell& cell, const int32_t* sums, int64_t row,
                                    int64_t rows) {
  constexpr int64_t kLanes = kWordLanes;
  const ByteShape& shape = cell.layer.shape;
  const auto [filters, columns] = std::array{shape.filters(), cell.block.columns};
  const int64_t width = RoundUp(columns, kLanes);
  std::byte* first = cell.operands.y + (row * filters + cell.block.column) * shape.result_bytes();
  if (shape.levels) return FinishBytes(cell, sums, width, reinterpret_cast<uint8_t*>(first), rows);
  if (!shape.scales) {
    auto* to = reinterpret_cast<int32_t*>(first);
    for (; rows > 0; --rows, sums += width, to += filters) {
      for (int64_t i = 0; i < columns; i += kLanes)
        StoreUpTo(hn::LoadU(WordTag(), sums + i), WordTag(), to + i, columns - i);
    }
    return;
  }
  const auto at = [&](int64_t vector) { return std::min(vector * kLanes, width - kLanes); };
  const Scaling scalings[] = {{cell, 0}, {cell, at(1)}, {cell, at(2)}, {cell, at(3)}};
  auto* to = reinterpret_cast<float*>(first);
  for (; rows > 0; --rows, sums += width, to += filters) {
    FLATGRAD_UNROLL
    for (int v = 0; v < 4; ++v) {
      const int64_t i = v * kLanes;
      if (i < columns) StoreUpTo(scalings[v].Value(sums + i), FloatTag(), to + i, columns - i);
    }
  }
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
