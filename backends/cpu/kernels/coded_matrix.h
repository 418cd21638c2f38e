// A product's right operand, held in fewer bits than the floats that it stands for. It is decoded
// in registers for a few rows, and block by block into the cache for more, so it never exists as
// floats in memory. Nothing here allocates.
//
// The matrix lies in strips of kStripColumns columns, each whole from top to bottom, so that a
// thread reads long runs however finely the columns are shared out. A strip of 16-bit floats is
// just its rows. A strip of integer codes has, for each block of rows, a row of scales, perhaps one
// of zero points, and then rows of 32-bit words, whose codes run down a column from the lowest
// bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/workers.h"
#include "graph/dtype.h"

namespace flatgrad::kernels {

struct Coding {
  static constexpr int64_t kStripColumns = 16;
  static constexpr int64_t kRowUnit = 16;  // Fills whole words at any width of code.

  DType dtype;  // float16, bfloat16, or uint8 for codes that stand for (code - zero point) * scale.
  int64_t rows;
  int64_t columns;
  // For codes alone.
  int64_t bits = 16;                // 2, 4 or 8.
  int64_t block = 0;                // The rows that share a scale, a multiple of kRowUnit.
  std::optional<float> zero_point;  // If all have the same.
  DType factors = kFloat32;         // Of the scales and zero points: 16 bits, if that holds them.

  bool has_codes() const { return dtype == kUInt8; }
  int64_t HeadBytes() const { return (zero_point ? 1 : 2) * kStripColumns * SizeOf(factors); }
  int64_t RowBytes() const { return kStripColumns * bits / 8; }
  int64_t BytesBefore(int64_t row) const {
    const int64_t heads = has_codes() ? DivideRoundingUp(row, block) : 0;
    return heads * HeadBytes() + RoundUp(row, kRowUnit) * RowBytes();
  }
  int64_t StripBytes() const { return BytesBefore(rows); }
  int64_t Bytes() const { return DivideRoundingUp(columns, kStripColumns) * StripBytes(); }
};

// These fill coding.Bytes(). The floats are of the coding's dtype, or are float32 and get rounded.
void EncodeFloats(const Coding& coding, DType dtype, const std::byte* floats, Steps steps,
                  std::byte* coded, const Workers& workers);
// Row j of each matrix is for column j. The codes' rows are dense, and start in the lowest bits.
void EncodeCodes(const Coding& coding, const Matrix<uint8_t>& codes, const Matrix<float>& scales,
                 const Matrix<float>& zero_points, std::byte* coded, const Workers& workers);

// The inverses, to dense matrices.
void RecoverFloats(const Coding& coding, const std::byte* coded, DType dtype, std::byte* floats);
void RecoverCodes(const Coding& coding, const std::byte* coded, uint8_t* codes);

// A rectangle of a coded matrix, whose row is a multiple of kRowUnit and column of kStripColumns.
struct CodedBlock {
  const Coding& coding;
  const std::byte* coded;
  Block block;

  // Its memory in the first strip, and how far on that is in the next.
  Footprint Strips() const {
    const int64_t begin = coding.BytesBefore(block.row);
    return {coded + block.column / Coding::kStripColumns * coding.StripBytes() + begin,
            coding.BytesBefore(block.row + block.rows) - begin, coding.StripBytes()};
  }
};

struct CodedLoops {
  static constexpr int64_t kMaxRows = 4;  // Of `multiply`. More would spill registers.

  // As GemmBlocks::pack and PairBlocks::pack, but the room is for a depth rounded up to kRowUnit.
  Panels<float> (*decode)(const CodedBlock& b, float* packed);
  Panels<float> (*decode_pairs)(const CodedBlock& b, float* packed);
  Panels<float> (*decode_transposed)(const CodedBlock& b, float* packed);
  // c = a x b, added to c if `accumulate`. The rows of a are dense, and end in zeros up to a
  // multiple of kRowUnit.
  void (*multiply)(const Matrix<float>& a, int64_t rows, const CodedBlock& b, float* c,
                   int64_t c_row_step, bool accumulate);
};

const CodedLoops& FindCodedLoops(const Coding& coding);

// As CodedLoops::multiply for codes, but each block of a row of a is rounded to bytes, under a
// scale of its own. It takes up to kLeftRows dense rows, which need no zeros, and room for
// LeftElements.
using CodedByteProduct = void (*)(const Matrix<float>& a, int64_t rows, const CodedBlock& b,
                                  float* c, int64_t c_row_step, bool accumulate, float* room);
// Null on a CPU that has no dot product for such codes.
CodedByteProduct FindCodedByteProduct(const Coding& coding);

}  // namespace flatgrad::kernels
