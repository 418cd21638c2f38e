#include "backends/cpu/kernels/coded_matrix.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/elementwise.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kStrip = Coding::kStripColumns;

// Makes a row of a strip from the `count` columns that there are, and zeros.
template <typename T, typename Get>
std::byte* PutRow(std::byte* to, int64_t count, const Get& get) {
  T row[kStrip] = {};
  if (count >= kStrip) {
    for (int64_t j = 0; j < kStrip; ++j) row[j] = get(j);
  } else {
    for (int64_t j = 0; j < count; ++j) row[j] = get(j);
  }
  std::memcpy(to, row, sizeof(row));
  return to + sizeof(row);
}

}  // namespace

void EncodeFloats(const Coding& coding, DType dtype, const std::byte* floats, Steps steps,
                  std::byte* coded, const Workers& workers) {
  const ElementLoop cast = FindCastLoop(dtype, coding.dtype);
  const CopyLoop copy = FindCopyLoop(SizeOf(dtype));
  const int64_t size = SizeOf(dtype);
  constexpr int64_t kSquare = Coding::kRowUnit * kStrip;
  const int64_t strip_bytes = coding.StripBytes();
  // Reads run along whichever axis is adjacent.
  const int64_t strips = steps.column == 1 ? 16 : 1;
  workers.ForRanges(coding.columns, strips * kStrip, [&](int64_t begin, int64_t end, auto) {
    for (int64_t row = 0; row < coding.rows; row += Coding::kRowUnit) {
      std::byte* strip = coded + row * coding.RowBytes();
      for (int64_t column = begin; column < end; column += kStrip) {
        const int64_t rows = std::min(Coding::kRowUnit, coding.rows - row);
        const int64_t columns = std::min(kStrip, end - column);
        alignas(kAlignmentBytes) std::byte square[kSquare * 4];
        if (rows * columns < kSquare) std::ranges::fill(square, std::byte{0});
        copy(square, {kStrip, 1}, floats + (row * steps.row + column * steps.column) * size, steps,
             rows, columns);
        std::byte* to = strip + column / kStrip * strip_bytes;
        cast({to}, {square}, {}, {}, 1, kSquare);
      }
    }
  });
}

void EncodeCodes(const Coding& coding, const Matrix<uint8_t>& codes, const Matrix<float>& scales,
                 const Matrix<float>& zero_points, std::byte* coded, const Workers& workers) {
  const int64_t rows = RoundUp(coding.rows, Coding::kRowUnit);
  const ElementLoop cast = FindCastLoop(kFloat32, coding.factors);
  const int64_t code_bytes = DivideRoundingUp(coding.rows * coding.bits, 8);
  workers.ForRanges(coding.columns, kStrip, [&](int64_t column, int64_t end, auto) {
    const int64_t count = end - column;
    std::byte* to = coded + column / kStrip * coding.StripBytes();
    for (int64_t row = 0; row < rows; row += 32 / coding.bits) {
      const auto head = [&](const Matrix<float>& factors) {
        alignas(kAlignmentBytes) std::byte floats[kStrip * 4];
        PutRow<float>(floats, count, [&](int64_t j) {
          return *factors.From(column + j, row / coding.block).data;
        });
        cast({to}, {floats}, {}, {}, 1, kStrip);
        to += kStrip * SizeOf(coding.factors);
      };
      if (row % coding.block == 0) head(scales);
      if (row % coding.block == 0 && !coding.zero_point) head(zero_points);
      const int64_t byte = row * coding.bits / 8;
      to = PutRow<uint32_t>(to, byte < code_bytes ? count : 0, [&](int64_t j) {
        const uint8_t* from = codes.From(column + j, byte).data;
        uint32_t word = 0;
        if (byte + 4 <= code_bytes) {
          std::memcpy(&word, from, 4);
        } else {
          std::memcpy(&word, from, code_bytes - byte);
        }
        return word;
      });
    }
  });
}

void RecoverFloats(const Coding& coding, const std::byte* coded, DType dtype, std::byte* floats) {
  const ElementLoop cast = FindCastLoop(coding.dtype, dtype);
  const int64_t size = SizeOf(dtype);
  alignas(kAlignmentBytes) std::byte elements[kStrip * 4];
  for (int64_t row = 0; row < coding.rows; ++row) {
    for (int64_t column = 0; column < coding.columns; column += kStrip) {
      const std::byte* from =
          coded + column / kStrip * coding.StripBytes() + row * coding.RowBytes();
      cast({elements}, {const_cast<std::byte*>(from)}, {}, {}, 1, kStrip);
      std::memcpy(floats + (row * coding.columns + column) * size, elements,
                  std::min(kStrip, coding.columns - column) * size);
    }
  }
}

void RecoverCodes(const Coding& coding, const std::byte* coded, uint8_t* codes) {
  for (int64_t column = 0; column < coding.columns; ++column) {
    const std::byte* strip = coded + column / kStrip * coding.StripBytes() + column % kStrip * 4;
    for (int64_t byte = 0; byte * 8 < coding.rows * coding.bits; ++byte) {
      const int64_t heads = byte * 8 / coding.bits / coding.block + 1;
      *codes++ = std::to_integer<uint8_t>(
          strip[heads * coding.HeadBytes() + byte / 4 * kStrip * 4 + byte % 4]);
    }
  }
}

}  // namespace flatgrad::kernels
