// Decodes a coded matrix. Each loop is a decoder, which knows the coding, feeding a sink.
#include <algorithm>

#include "backends/cpu/kernels/coded_matrix.h"
#include "graph/trimming.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/coded_loops.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/coded_cursor-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using Words = hn::ScalableTag<int32_t>;

// Codes of up to 4 bits are a kind of their own where a vector can hold a table of all 16. So are
// bytes around the zero point 128, which is what signed weights become.
enum class Kind : uint8_t { kBFloat16, kFloat16, kCodes, kTableCodes, kSignedBytes };

// What a signed byte is multiplied by when it is the highest of a word.
constexpr float kHighest = 0x1p24F;

// One of each word's bytes, times kHighest. That takes a shuffle, where the byte itself takes two
// shifts.
template <int kByte>
HWY_INLINE Vector RaisedByte(hn::Vec<Words> words) {
#if HWY_TARGET == HWY_SCALAR
  return hn::ConvertTo(Floats(), hn::ShiftLeft<24>(hn::ShiftRight<8 * kByte>(words)));
#else
  constexpr auto kFrom = [](int word) { return (4 * word + kByte) << 24 | 0x808080; };
  HWY_ALIGN static constexpr int32_t kPlaces[] = {kFrom(0), kFrom(1), kFrom(2), kFrom(3)};
  return hn::ConvertTo(Floats(), hn::TableLookupBytesOr0(words, hn::LoadDup128(Words(), kPlaces)));
#endif
}

// Gives the lowest code of each word as a float.
template <Kind kKind>
struct CodeReader {
  HWY_INLINE explicit CodeReader(int64_t bits)
      : mask(hn::Set(Words(), (1 << bits) - 1)),
        table(hn::ConvertTo(Floats(), hn::And(hn::Iota(Words(), 0), mask))) {}

  HWY_INLINE Vector operator()(hn::Vec<Words> words) const {
#if HWY_TARGET == HWY_AVX3  // Its lookup ignores the bits above the table's size.
    if constexpr (kKind == Kind::kTableCodes)
      return Vector{_mm512_permutexvar_ps(words.raw, table.raw)};
#endif
    return hn::ConvertTo(Floats(), hn::And(words, mask));
  }

  hn::Vec<Words> mask;
  Vector table;
};

// Calls sink.Take(k, v, first, second) with rows k and k + 1 of the block, for each even k up to a
// multiple of kRowUnit, and each of the vectors that start at `column` of the matrix. A sink
// that kScales gets codes less their zero points, and then sink.Scale(v, scales) for each block.
template <Kind kKind, int kVectors, class Sink>
HWY_INLINE void Decode(const CodedBlock& b, int64_t column, Sink& sink) {
  const Coding& coding = b.coding;
  const int64_t rows = RoundUp(b.block.rows, Coding::kRowUnit);
  if constexpr (kKind < Kind::kCodes) {
    constexpr DType kDType = kKind == Kind::kFloat16 ? kFloat16 : kBFloat16;
    constexpr int64_t kRowBytes = kStrip * 2;
    Cursor<kVectors> cursor(b, column, b.block.row * kRowBytes);
    for (int64_t k = 0; k < rows; k += 2, cursor.at += 2 * kRowBytes) {
      cursor.Prefetch();
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sink.Take(k, v, LoadHalves<kDType>(cursor.template Of<uint16_t>(v)),
                  LoadHalves<kDType>(cursor.template Of<uint16_t>(v, kRowBytes)));
      }
    }
  } else {
    const auto width = hn::Set(Words(), static_cast<int32_t>(coding.bits));
    const CodeReader<kKind> read(coding.bits);
    const int64_t per_word = 32 / coding.bits;
    const int64_t block = coding.block;
    const int64_t head_bytes = coding.HeadBytes();
    const DType dtype = coding.factors;
    const bool one_zero = coding.zero_point.has_value();
    const float zero_point = coding.zero_point.value_or(0);
    int64_t done = b.block.row % block;  // Of the rows that share the first scale.
    Cursor<kVectors> cursor(
        b, column, b.block.row / block * head_bytes + (b.block.row - done) * coding.RowBytes());
    for (int64_t k = 0; k < rows; done = 0) {
      Vector scales[kVectors];
      Vector zeros[kVectors];
      cursor.Prefetch();
      FLATGRAD_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        scales[v] = cursor.Factors(dtype, v, 0);
        if constexpr (kKind == Kind::kSignedBytes)
          scales[v] = hn::Mul(scales[v], hn::Set(Floats(), 1 / kHighest));
        zeros[v] =
            one_zero ? hn::Set(Floats(), zero_point) : cursor.Factors(dtype, v, head_bytes / 2);
      }
      cursor.Prefetch(head_bytes / 2);
      cursor.at += head_bytes + done * coding.RowBytes();
      for (const int64_t end = std::min(rows, k + block - done); k < end;
           cursor.at += kWordRowBytes) {
        hn::Vec<Words> words[kVectors];
        cursor.Prefetch();
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          words[v] = hn::LoadU(Words(), cursor.template Of<int32_t>(v));
        }
        if constexpr (kKind == Kind::kSignedBytes) {
          FLATGRAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const auto bytes =
                hn::Xor(words[v], hn::Set(Words(), static_cast<int32_t>(0x80808080U)));
            const auto scaled = [&](Vector code) HWY_ATTR {
              return Sink::kScales ? code : hn::Mul(code, scales[v]);
            };
            sink.Take(k, v, scaled(RaisedByte<0>(bytes)), scaled(RaisedByte<1>(bytes)));
            sink.Take(k + 2, v, scaled(RaisedByte<2>(bytes)), scaled(RaisedByte<3>(bytes)));
          }
          k += 4;
          continue;
        }
        for (const int64_t next = k + per_word; k < next; k += 2) {
          FLATGRAD_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Vector weights[2];
            FLATGRAD_UNROLL
            for (Vector& weight : weights) {
              weight = hn::Sub(read(words[v]), zeros[v]);
              if constexpr (!Sink::kScales) weight = hn::Mul(weight, scales[v]);
              words[v] = hn::Shr(words[v], width);
            }
            sink.Take(k, v, weights[0], weights[1]);
          }
        }
      }
      if constexpr (Sink::kScales) {
        FLATGRAD_UNROLL
        for (int v = 0; v < kVectors; ++v) sink.Scale(v, scales[v]);
      }
    }
  }
}

template <bool kPairs>
struct Storer {
  static constexpr bool kScales = false;

  HWY_INLINE void Take(int64_t k, int v, Vector first, Vector second) const {
    if constexpr (kPairs) {
      hn::StoreU(PairAcross(first, second), Floats(), to + k / 2 * row_step + v * kLanes);
    } else {
      hn::StoreU(first, Floats(), to + k * row_step + v * kLanes);
      hn::StoreU(second, Floats(), to + (k + 1) * row_step + v * kLanes);
    }
  }

  float* to;
  int64_t row_step;
};

// A panel's worth of columns or fewer, to rows of `width`, which is whole vectors.
template <Kind kKind, bool kPairs>
HWY_NOINLINE void DecodePanel(const CodedBlock& b, int64_t column, int64_t width, float* to) {
  if (width == kPanel) {
    const Storer<kPairs> storer = {to, kPanel};
    return Decode<kKind, kTileVectors>(b, column, storer);
  }
  for (int64_t j = 0; j < width; j += kLanes) {
    const Storer<kPairs> storer = {to + j, width};
    Decode<kKind, 1>(b, column + j, storer);
  }
}

template <Kind kKind, bool kPairs>
Panels<float> DecodeBlock(const CodedBlock& b, float* packed) {
  const int64_t depth = RoundUp(b.block.rows, Coding::kRowUnit) / (kPairs ? 2 : 1);
  const int64_t columns = b.block.columns;
  const int64_t whole = columns / kPanel * kPanel;
  const int64_t edge_width = RoundUp(columns - whole, kLanes);
  for (int64_t j = 0; j < columns; j += kPanel) {
    DecodePanel<kKind, kPairs>(b, b.block.column + j, j < whole ? kPanel : edge_width,
                               packed + j * depth);
  }
  return {packed, kPanel, depth * kPanel, packed + whole * depth, edge_width};
}

// Square by square, each of which is decoded and then packed as any transposed matrix is.
template <Kind kKind>
Panels<float> DecodeTransposed(const CodedBlock& b, float* packed) {
  constexpr int64_t kSide = std::max(kPanel, Coding::kRowUnit);
  HWY_ALIGN float square[kSide * kPanel];
  const auto [first_row, columns, first_column, depth] = b.block;
  const int64_t whole = columns / kPanel * kPanel;
  const int64_t edge_width = RoundUp(columns - whole, kLanes);
  for (int64_t k = 0; k < depth; k += kPanel) {
    const int64_t count = std::min(kPanel, depth - k);
    const int64_t step = RoundUp(count, kLanes);
    for (int64_t first = 0; first < columns; first += kSide) {
      const int64_t end = std::min(columns, first + kSide);
      DecodePanel<kKind, false>({b.coding, b.coded, {first_row + first, end - first}},
                                first_column + k, step, square);
      for (int64_t j = first; j < end; j += kPanel) {
        const int64_t width = j < whole ? kPanel : edge_width;
        PackAnyPanel<float>({square + (j - first) * step, {1, step}}, count,
                            std::min(kPanel, end - j), width, packed + j * depth + k * width);
      }
    }
  }
  return {packed, kPanel, depth * kPanel, packed + whole * depth, edge_width};
}

// With kTwoSums, one row keeps its even and odd steps apart, to have enough sums in flight.
template <int kRows, int kVectors, bool kTwoSums>
struct Multiplier {
  static constexpr bool kScales = true;
  static constexpr int kSumRows = kTwoSums ? 2 : kRows;

  HWY_INLINE void Take(int64_t k, int v, Vector first, Vector second) {
    FLATGRAD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float* left = a + r * a_row_step + k;
      Vector& other = tile.sums[kTwoSums ? 1 : r][v];
      tile.sums[r][v] = hn::MulAdd(hn::Set(Floats(), left[0]), first, tile.sums[r][v]);
      other = hn::MulAdd(hn::Set(Floats(), left[1]), second, other);
    }
  }

  HWY_INLINE void Scale(int v, Vector scales) {
    if constexpr (kTwoSums) tile.sums[0][v] = hn::Add(tile.sums[0][v], tile.sums[1][v]);
    FLATGRAD_UNROLL
    for (int r = 0; r < kSumRows; ++r) {
      if (r < kRows) totals.sums[r][v] = hn::MulAdd(tile.sums[r][v], scales, totals.sums[r][v]);
      tile.sums[r][v] = hn::Zero(Floats());
    }
  }

  const float* a;
  int64_t a_row_step;
  RegisterTile<float, kSumRows, kVectors> tile;  // Since the last Scale.
  RegisterTile<float, kRows, kVectors> totals;
};

// Other codes take too many registers for a wider tile, and their arithmetic is slower than memory.
template <Kind kKind>
constexpr int kOneRowVectors =
    kKind < Kind::kCodes || kKind == Kind::kSignedBytes ? kRowVectors : kTileVectors;

// Gives kRows rows of sums, a panel apart.
template <Kind kKind, int kRows, int kVectors>
HWY_NOINLINE void MultiplyTile(const Matrix<float>& a, const CodedBlock& b, int64_t column,
                               float* sums) {
  constexpr bool kTwoSums = kRows == 1 && kOneRowVectors<kKind> < 8;
  Multiplier<kRows, kVectors, kTwoSums> multiplier = {a.data, a.steps.row};
  Decode<kKind, kVectors>(b, column, multiplier);
  if constexpr (kKind < Kind::kCodes) {
    FLATGRAD_UNROLL
    for (int v = 0; v < kVectors; ++v) multiplier.Scale(v, hn::Set(Floats(), 1));
  }
  multiplier.totals.Store(sums, kPanel);
}

template <Kind kKind, int kVectors>
constexpr decltype(&MultiplyTile<kKind, 1, 1>) kTiles[CodedLoops::kMaxRows] = {
    MultiplyTile<kKind, 1, kVectors>, MultiplyTile<kKind, 2, kVectors>,
    MultiplyTile<kKind, 3, kVectors>, MultiplyTile<kKind, 4, kVectors>};

template <Kind kKind>
void Multiply(const Matrix<float>& a, int64_t rows, const CodedBlock& b, float* c,
              int64_t c_row_step, bool accumulate) {
  constexpr int kWidest = kOneRowVectors<kKind>;
  HWY_ALIGN float sums[std::max(CodedLoops::kMaxRows * kPanel, kWidest * kLanes)];
  for (int64_t j = 0, count = 0; j < b.block.columns; j += count) {
    const int vectors = NextTileVectors(b.block.columns - j, rows == 1 ? kWidest : kTileVectors);
    count = std::min(vectors * kLanes, b.block.columns - j);
    const auto multiply = vectors == 1              ? kTiles<kKind, 1>[rows - 1]
                          : vectors == kTileVectors ? kTiles<kKind, kTileVectors>[rows - 1]
                                                    : MultiplyTile<kKind, 1, kWidest>;
    multiply(a, b, b.block.column + j, sums);
    MoveRows(sums, rows, count, c + j, c_row_step, accumulate);
  }
}

template <Kind kKind>
constexpr CodedLoops kLoops = {DecodeBlock<kKind, false>, DecodeBlock<kKind, kHasPairs>,
                               DecodeTransposed<kKind>, Multiply<kKind>};

const CodedLoops* CodedLoopsFor(const Coding& coding) {
  constexpr Kind kFewBits = HWY_TARGET == HWY_AVX3 ? Kind::kTableCodes : Kind::kCodes;
  if (Keeps("ops/primitives/unblock.h") && coding.has_codes()) {
    if (coding.bits == 8 && coding.zero_point == 128) return &kLoops<Kind::kSignedBytes>;
    return coding.bits <= 4 ? &kLoops<kFewBits> : &kLoops<Kind::kCodes>;
  }
  if (Keeps(kFloat16) && coding.dtype == kFloat16) return &kLoops<Kind::kFloat16>;
  if constexpr (!Keeps(kBFloat16)) RefuseLeftOut("a dtype", NameOf(coding.dtype));
  return &kLoops<Kind::kBFloat16>;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(CodedLoopsFor);

const CodedLoops& FindCodedLoops(const Coding& coding) {
  return *HWY_DYNAMIC_DISPATCH(CodedLoopsFor)(coding);
}

}  // namespace flatgrad::kernels
#endif
