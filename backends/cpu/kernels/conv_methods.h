// The methods that MakeConv chooses from, and what they share.
#pragma once

#include <bit>

#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/gemm_block.h"

namespace flatgrad::kernels {

// Into how many parts a weight gradient may cut its pixels. Each has its own sums of all the
// weights, which must stay few beside the images, and enough work to pay for starting and adding
// them.
inline int64_t AffordableParts(const ConvShape& shape) {
  constexpr int64_t kMostParts = 64;
  constexpr double kPartFlops = 3e5;
  const auto busy = static_cast<int64_t>(std::min<double>(shape.flops() / kPartFlops, kMostParts));
  return static_cast<int64_t>(std::bit_floor<uint64_t>(
      std::max<int64_t>(std::min(busy, ImageElements(shape) / shape.weights() / 16), 1)));
}

// `count` elements, rounded up so that what follows them in scratch starts a cache line.
template <typename T>
constexpr int64_t WholeLines(int64_t count) {
  return RoundUp(count, kAlignmentBytes / sizeof(T));
}

// The same in an odd number of lines, so that planes fall into different sets of the cache.
template <typename T>
constexpr int64_t OddLines(int64_t count) {
  return WholeLines<T>(count) | WholeLines<T>(1);
}

// Weight gradients whose pixels are cut into parts: part 0 sums into the result, the others into
// scratch, and they are added in order.
template <typename T>
struct PartialWeights {
  int64_t parts = 1;
  int64_t size = 0;

  int64_t scratch_bytes() const { return (parts - 1) * WholeLines<T>(size) * sizeof(T); }
  T* Of(const ConvCall<T>& call, int64_t part) const {
    if (part == 0) return call.result;
    return reinterpret_cast<T*>(call.scratch) + (part - 1) * WholeLines<T>(size);
  }
  void AddUp(const ConvCall<T>& call) const {
    if (parts == 1) return;
    const int64_t grain = WholeLines<T>(DivideRoundingUp(16 << 10, parts));  // Some 2 us.
    call.workers.ForRanges(size, grain, [&](int64_t begin, int64_t end, std::byte* /*scratch*/) {
      for (int64_t part = 1; part < parts; ++part) {
        const T* partial = Of(call, part);
        for (int64_t i = begin; i < end; ++i) call.result[i] += partial[i];
      }
    });
  }
};

// Hands a block to the epilogue in pieces of the size that it runs best on.
inline void FinishInPieces(const Epilogue& epilogue, int64_t part, Interval pixels,
                           Interval columns, std::byte* scratch) {
  constexpr int64_t kPieceElements = 8 << 10;
  const int64_t rows = EvenLength(pixels.size(), kPieceElements / columns.size());
  for (int64_t row = pixels.begin; row < pixels.end; row += rows) {
    epilogue.Run(part, {row, std::min(rows, pixels.end - row), columns.begin, columns.size()},
                 scratch);
  }
}

template <typename T>
void CopyMatrix(CopyLoop copy, T* to, Steps to_steps, const Matrix<T>& from, int64_t rows,
                int64_t columns) {
  copy(reinterpret_cast<std::byte*>(to), to_steps, reinterpret_cast<const std::byte*>(from.data),
       from.steps, rows, columns);
}

// Zeroes a block of a matrix.
template <typename T>
void ClearBlock(T* matrix, int64_t row_step, Interval rows, Interval columns) {
  const int64_t together = columns.size() == row_step ? rows.size() : 1;
  for (int64_t row = rows.begin; row < rows.end; row += together) {
    std::fill_n(matrix + row * row_step + columns.begin, together * columns.size(), 0);
  }
}

template <typename T>
std::unique_ptr<Conv<T>> MakeDirectConv(const ConvShape& shape, ConvPass pass);
template <typename T>
std::unique_ptr<Conv<T>> MakeWinogradConv(const ConvShape& shape, ConvPass pass);
template <typename T>
std::unique_ptr<Conv<T>> MakeDepthwiseConv(const ConvShape& shape, ConvPass pass);
template <typename T>
std::unique_ptr<Conv<T>> MakeScatterConv(const ConvShape& shape);
template <typename T>
std::unique_ptr<Conv<T>> MakePlanarConv(const ConvShape& shape, ConvPass pass);
std::unique_ptr<Conv<float>> MakeChunkedConv(const ConvShape& shape, ConvPass pass, bool pairs);
std::unique_ptr<Conv<float>> MakeChunkedWeightGradient(const ConvShape& shape, bool pairs);

}  // namespace flatgrad::kernels
