#include "backends/cpu/kernels/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/refusal.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/copy.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kVectorBytes = std::max<int64_t>(16, kLanesOf<uint8_t>);
constexpr int64_t kMemcpyBytes = 2048;  // From here on, the call to libc is lost in the copy.

// Copies rows in pieces of the largest power of two that fits. The last piece overlaps the one
// before it, so there is no tail.
template <int64_t kPiece = kVectorBytes>
HWY_INLINE void CopyInPieces(uint8_t* to, int64_t to_step, const uint8_t* from, int64_t from_step,
                             int64_t rows, int64_t bytes) {
  if constexpr (kPiece > 1) {
    if (bytes < kPiece) return CopyInPieces<kPiece / 2>(to, to_step, from, from_step, rows, bytes);
  }
  const hn::CappedTag<uint8_t, kPiece> d;
  const int64_t last = bytes - kPiece;
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* out = to + row * to_step;
    const uint8_t* in = from + row * from_step;
    if constexpr (kLanesOf < uint8_t >> 1) {
      if constexpr (kPiece == kVectorBytes) {
        for (int64_t i = 0; i < last; i += kPiece) hn::StoreU(hn::LoadU(d, in + i), d, out + i);
      } else {
        hn::StoreU(hn::LoadU(d, in), d, out);
      }
      hn::StoreU(hn::LoadU(d, in + last), d, out + last);
    } else {
      for (int64_t i = 0; i < last; i += kPiece) std::memcpy(out + i, in + i, kPiece);
      std::memcpy(out + last, in + last, kPiece);
    }
  }
}

void CopyDenseRows(uint8_t* to, int64_t to_step, const uint8_t* from, int64_t from_step,
                   int64_t rows, int64_t bytes) {
  if (to_step == bytes && from_step == bytes) bytes *= std::exchange(rows, 1);
  // On AMD, memcpy takes 7 times as long if it writes a few bytes past its source within a page.
  const uintptr_t lead =
      (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from)) % 4096;
  if (bytes < kMemcpyBytes || (lead > 0 && lead < 32))
    return CopyInPieces(to, to_step, from, from_step, rows, bytes);
  for (int64_t row = 0; row < rows; ++row) {
    std::memcpy(to + row * to_step, from + row * from_step, bytes);
  }
}

// Fills each row with one element.
template <typename T, int64_t kPiece = kLanesOf<T>>
HWY_INLINE void FillRows(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t rows,
                         int64_t columns) {
  if constexpr (kPiece > 1) {
    if (columns < kPiece)
      return FillRows<T, kPiece / 2>(to, to_step, from, from_step, rows, columns);
  }
  const hn::CappedTag<T, kPiece> d;
  const int64_t last = columns - kPiece;
  for (int64_t row = 0; row < rows; ++row) {
    T* out = to + row * to_step;
    const auto value = hn::Set(d, from[row * from_step]);
    for (int64_t i = 0; i < last; i += kPiece) hn::StoreU(value, d, out + i);
    hn::StoreU(value, d, out + last);
  }
}

#if HWY_TARGET != HWY_SCALAR
// A 128-bit piece of each of the `kPieces` source lines that lie `step` apart.
template <int kPieces, typename T>
HWY_INLINE auto LoadPieces(const T* from, int64_t step) {
  const hn::CappedTag<T, kPieces * 16 / sizeof(T)> d;
  if constexpr (kPieces == 1) {
    return hn::LoadU(d, from);
  } else {
    return hn::Combine(d, LoadPieces<kPieces / 2>(from + kPieces / 2 * step, step),
                       LoadPieces<kPieces / 2>(from, step));
  }
}

// Transposes `kPieces` squares of side n = 16 / sizeof(T), side by side. Each 128-bit part of the
// vectors holds one square, which log2(n) perfect shuffles transpose.
template <int kPieces, typename T>
HWY_INLINE void TransposeBlock(T* to, int64_t to_step, const T* from, int64_t from_step) {
  constexpr int kSide = 16 / sizeof(T);
  const hn::CappedTag<T, kPieces * kSide> d;
  hn::Vec<decltype(d)> lines[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    lines[i] = LoadPieces<kPieces>(from + i * from_step, kSide * from_step);
  }
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    hn::Vec<decltype(d)> shuffled[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      shuffled[2 * i] = hn::InterleaveLower(d, lines[i], lines[i + kSide / 2]);
      shuffled[2 * i + 1] = hn::InterleaveUpper(d, lines[i], lines[i + kSide / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) lines[i] = shuffled[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) hn::StoreU(lines[i], d, to + i * to_step);
}

// to[r * to_step + c] = from[c * from_step + r], for at least one square. Blocks at the edges
// overlap their neighbours. A band of rows uses up each cache line that it reads.
template <typename T, int kPieces = std::min<int>(kVectorBytes / 16, sizeof(T))>
void Transpose(T* to, int64_t to_step, const T* from, int64_t from_step, int64_t rows,
               int64_t columns) {
  constexpr int64_t kSide = 16 / sizeof(T);
  constexpr int64_t kWidth = kPieces * kSide;
  constexpr int64_t kBand = 64 / sizeof(T);
  if constexpr (kPieces > 1) {
    if (columns < kWidth) {
      return Transpose<T, kPieces / 2>(to, to_step, from, from_step, rows, columns);
    }
  }
  for (int64_t band = 0; band < rows; band += kBand) {
    const int64_t band_end = std::min(rows, band + kBand);
    for (int64_t next_column = 0; next_column < columns; next_column += kWidth) {
      const int64_t c = std::min(next_column, columns - kWidth);
#pragma GCC unroll 1
      for (int64_t next_row = band; next_row < band_end; next_row += kSide) {
        const int64_t r = std::min(next_row, rows - kSide);
        TransposeBlock<kPieces>(to + r * to_step + c, to_step, from + c * from_step + r, from_step);
      }
    }
  }
}

// Between planes and pixels of 2 to 4 channels, for at least one vector of pixels. A `plane_step`
// of 0 repeats one plane. The last vector overlaps the one before it.
template <typename T>
void Interleave(T* pixels, const T* planes, int64_t plane_step, int64_t count, int64_t channels) {
  const hn::ScalableTag<T> d;
  for (int64_t next = 0; next < count; next += kLanesOf<T>) {
    const int64_t i = std::min(next, count - kLanesOf<T>);
    const T* from = planes + i;
    const auto first = hn::LoadU(d, from);
    const auto second = hn::LoadU(d, from + plane_step);
    const auto last = hn::LoadU(d, from + (channels - 1) * plane_step);
    if (channels == 2) {
      hn::StoreInterleaved2(first, second, d, pixels + 2 * i);
    } else if (channels == 3) {
      hn::StoreInterleaved3(first, second, last, d, pixels + 3 * i);
    } else {
      hn::StoreInterleaved4(first, second, hn::LoadU(d, from + 2 * plane_step), last, d,
                            pixels + 4 * i);
    }
  }
}

// The other way, for 2 or 3 channels.
template <typename T>
void Deinterleave(T* planes, int64_t plane_step, const T* pixels, int64_t count, int64_t channels) {
  const hn::ScalableTag<T> d;
  for (int64_t next = 0; next < count; next += kLanesOf<T>) {
    const int64_t i = std::min(next, count - kLanesOf<T>);
    hn::Vec<decltype(d)> first, second, third;
    if (channels == 2) {
      hn::LoadInterleaved2(d, pixels + 2 * i, first, second);
    } else {
      hn::LoadInterleaved3(d, pixels + 3 * i, first, second, third);
      hn::StoreU(third, d, planes + 2 * plane_step + i);
    }
    hn::StoreU(first, d, planes + i);
    hn::StoreU(second, d, planes + plane_step + i);
  }
}

// Rows of more than one vector, whose source has a step of -1 or 2. Nothing is read past its last
// element.
template <typename T>
void CopyStepping(T* to, int64_t to_step, const T* from, Steps from_steps, int64_t rows,
                  int64_t columns) {
  const hn::ScalableTag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  for (int64_t row = 0; row < rows; ++row) {
    T* out = to + row * to_step;
    const T* in = from + row * from_steps.row;
    for (int64_t next = 0; next < columns - 1; next += kLanes) {
      const int64_t i = std::min(next, columns - 1 - kLanes);
      hn::StoreU(from_steps.column == 2 ? hn::ConcatEven(d, hn::LoadU(d, in + 2 * i + kLanes),
                                                         hn::LoadU(d, in + 2 * i))
                                        : hn::Reverse(d, hn::LoadU(d, in - i - kLanes + 1)),
                 d, out + i);
    }
    out[columns - 1] = in[(columns - 1) * from_steps.column];
  }
}

// The copies that shuffle lanes, into rows that are dense. Returns whether one fits.
template <typename T>
bool CopyByShuffles(T* to, int64_t to_step, const T* from, Steps from_steps, int64_t rows,
                    int64_t columns) {
  constexpr int64_t kLanes = kLanesOf<T>;
  if (columns >= 2 && columns <= 4 && rows >= kLanes && to_step == columns && from_steps.row == 1) {
    Interleave(to, from, from_steps.column, rows, columns);
  } else if (rows >= 2 && rows <= 3 && columns >= kLanes && from_steps.column == rows &&
             from_steps.row == 1) {
    Deinterleave(to, to_step, from, columns, rows);
  } else if constexpr (sizeof(T) == 1) {  // Highway 1.0.3 cannot reverse bytes.
    return false;
  } else if (columns > kLanes && (from_steps.column == -1 || from_steps.column == 2)) {
    CopyStepping(to, to_step, from, from_steps, rows, columns);
  } else {
    return false;
  }
  return true;
}
#endif

template <typename T>
void CopyEach(T* HWY_RESTRICT to, Steps to_steps, const T* HWY_RESTRICT from, Steps from_steps,
              int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    T* out = to + row * to_steps.row;
    const T* in = from + row * from_steps.row;
#pragma GCC unroll 4
    for (int64_t i = 0; i < columns; ++i) out[i * to_steps.column] = in[i * from_steps.column];
  }
}

template <typename T>
void Copy(std::byte* to_bytes, Steps to_steps, const std::byte* from_bytes, Steps from_steps,
          int64_t rows, int64_t columns) {
  if (rows <= 0 || columns <= 0) return;
  T* to = reinterpret_cast<T*>(to_bytes);
  const T* from = reinterpret_cast<const T*>(from_bytes);
  const auto swap_axes = [&] {
    std::swap(rows, columns);
    std::swap(to_steps.row, to_steps.column);
    std::swap(from_steps.row, from_steps.column);
  };
  // Rows run along the target's dense axis, if it has one.
  if (rows > 1 && (columns == 1 || (to_steps.column != 1 && to_steps.row == 1))) swap_axes();
  if (to_steps.column == 1) {
    if (from_steps.row == 0 && from_steps.column == 0 && to_steps.row == columns)
      columns *= std::exchange(rows, 1);
    constexpr int64_t kSize = sizeof(T);
    if (from_steps.column == 1) {
      return CopyDenseRows(reinterpret_cast<uint8_t*>(to), to_steps.row * kSize,
                           reinterpret_cast<const uint8_t*>(from), from_steps.row * kSize, rows,
                           columns * kSize);
    }
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kSize == 1 || kSize == 4) {
      if (CopyByShuffles(to, to_steps.row, from, from_steps, rows, columns)) return;
    }
#endif
    if (from_steps.column == 0) {
      return FillRows(to, to_steps.row, from, from_steps.row, rows, columns);
    }
#if HWY_TARGET != HWY_SCALAR
    if (from_steps.row == 1 && std::min(rows, columns) * kSize >= 16) {
      return Transpose(to, to_steps.row, from, from_steps.column, rows, columns);
    }
#endif
  }
  if (columns < 4 && rows > columns) swap_axes();
  CopyEach(to, to_steps, from, from_steps, rows, columns);
}

CopyLoop CopyLoopOf(int element_bytes) {
  if (element_bytes == 1) return Copy<uint8_t>;
  if (element_bytes == 2) return Copy<uint16_t>;
  if (element_bytes == 4) return Copy<uint32_t>;
  FLATGRAD_CHECK(element_bytes == 8);
  return Copy<uint64_t>;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(CopyLoopOf);

CopyLoop FindCopyLoop(int element_bytes) { return HWY_DYNAMIC_DISPATCH(CopyLoopOf)(element_bytes); }

}  // namespace flatgrad::kernels
#endif
