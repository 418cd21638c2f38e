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

// Turns the sums of a cell's rows into its result, from the top row down.
class Finisher {
 public:
  HWY_INLINE Finisher(const ByteCell& cell, int64_t width)
      : rounder_(cell.layer.shape.levels.value_or(Levels())),
        shape_(cell.layer.shape),
        columns_(cell.block.columns),
        width_(width),
        row_bytes_(shape_.filters() * shape_.result_bytes()),
        first_(cell.operands.y + cell.block.column * shape_.result_bytes()) {
    // A narrow panel's are repeated, for rows that follow one another in the four vectors.
    for (int64_t v = 0, column = 0; v < 4;
         ++v, column = column + kLanes < width ? column + kLanes : 0) {
      factors_[v] = Load(cell.operands.factors, cell.block, column);
      shifts_[v] = Load(cell.operands.shifts, cell.block, column);
    }
    Seek(cell.block.row);
  }

  HWY_INLINE void Seek(int64_t row) { to_ = first_ + row * row_bytes_; }

  // For a whole panel, if the layer scales. With any branch here, GCC spills the sums in their
  // loop.
  template <bool kRounds, int kRows>
  HWY_INLINE void FromRegisters(const Words (&sums)[kRows][4]) {
    std::byte* to = to_;
    const int64_t row_bytes = row_bytes_;
    to_ += kRows * row_bytes;
    if constexpr (kRounds) {
      const Rounder rounder = rounder_;
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r, to += row_bytes) {
        StoreBytes(rounder, sums[r], to, kBytePanel);
      }
    } else {
      FLATGRAD_UNROLL
      for (int r = 0; r < kRows; ++r, to += row_bytes) {
        FLATGRAD_UNROLL
        for (int v = 0; v < 4; ++v) StoreFloats(sums[r][v], v, to, kBytePanel);
      }
    }
  }

  // The sums are dense, and of the panel's width.
  HWY_NOINLINE void FromMemory(const int32_t* sums, int64_t rows) {
    const Finisher own = *this;  // No store can change a copy.
    to_ += rows * row_bytes_;
    shape_.levels ? own.WriteBytes(sums, rows) : own.WriteWords(sums, rows);
  }

 private:
  static constexpr int64_t kLanes = kWordLanes;

  static HWY_INLINE Floats Load(ByteOperands::PerFilter numbers, const Block& block,
                                int64_t column) {
    if (numbers.shared) return hn::Set(FloatTag(), *numbers.data);
    return LoadUpTo(FloatTag(), numbers.data + block.column + column, block.columns - column);
  }
  static HWY_INLINE Words At(const int32_t* sums, int64_t v) {
    return hn::LoadU(WordTag(), sums + v * kLanes);
  }

  HWY_INLINE Floats Steps(Words sums, int v) const {
    return hn::MulAdd(hn::ConvertTo(FloatTag(), sums), factors_[v], shifts_[v]);
  }
  HWY_INLINE void StoreBytes(const Rounder& rounder, const Words (&sums)[4], std::byte* to,
                             int64_t count) const {
    rounder.StoreFour(Steps(sums[0], 0), Steps(sums[1], 1), Steps(sums[2], 2), Steps(sums[3], 3),
                      reinterpret_cast<uint8_t*>(to), count);
  }
  // Rounded twice, as the lines that it stands for would be.
  HWY_INLINE void StoreFloats(Words sums, int v, std::byte* row, int64_t columns) const {
    const FloatTag d;
    StoreUpTo(hn::Add(hn::Mul(hn::ConvertTo(d, sums), factors_[v]), shifts_[v]), d,
              reinterpret_cast<float*>(row) + v * kLanes, columns - v * kLanes);
  }

  HWY_INLINE void WriteBytes(const int32_t* sums, int64_t rows) const {
    std::byte* to = to_;
    if (width_ > 2 * kLanes) {
      for (; rows > 0; --rows, sums += width_, to += row_bytes_) {
        StoreBytes(rounder_, {At(sums, 0), At(sums, 1), At(sums, 2), At(sums + width_, -1)}, to,
                   columns_);
      }
      return;
    }
    if (row_bytes_ == width_ && columns_ == width_) {
      const int64_t several = width_ == kLanes ? 4 : 2;
      for (; rows >= several; rows -= several, sums += kBytePanel, to += kBytePanel)
        StoreBytes(rounder_, {At(sums, 0), At(sums, 1), At(sums, 2), At(sums, 3)}, to, kBytePanel);
    }
    for (; rows > 0; --rows, sums += width_, to += row_bytes_) {
      auto* bytes = reinterpret_cast<uint8_t*>(to);
      rounder_.Store(Steps(At(sums, 0), 0), bytes, columns_);
      if (width_ > kLanes) rounder_.Store(Steps(At(sums, 1), 1), bytes + kLanes, columns_ - kLanes);
    }
  }

  HWY_INLINE void WriteWords(const int32_t* sums, int64_t rows) const {
    const bool scales = shape_.scales;
    for (std::byte* to = to_; rows > 0; --rows, sums += width_, to += row_bytes_) {
      FLATGRAD_UNROLL
      for (int v = 0; v < 4; ++v) {
        if (v * kLanes >= width_) break;
        if (scales) {
          StoreFloats(At(sums, v), v, to, columns_);
        } else {
          StoreUpTo(At(sums, v), WordTag(), reinterpret_cast<int32_t*>(to) + v * kLanes,
                    columns_ - v * kLanes);
        }
      }
    }
  }

  Floats factors_[4];
  Floats shifts_[4];
  Rounder rounder_;
  const ByteShape& shape_;
  int64_t columns_;
  int64_t width_;
  int64_t row_bytes_;
  std::byte* first_;  // The cell's first column, in the result's first row.
  std::byte* to_;
};

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
