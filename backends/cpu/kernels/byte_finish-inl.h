// How a cell's sums become its result: as they are, as floats, or as bytes.

#if defined(FLATGRAD_BYTE_FINISH_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_BYTE_FINISH_INL_H_
#undef FLATGRAD_BYTE_FINISH_INL_H_
#else
#define FLATGRAD_BYTE_FINISH_INL_H_
#endif

#include "backends/cpu/kernels/byte_panel-inl.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"
#include "backends/cpu/kernels/levels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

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
