// The methods that MakeConv chooses from, and what they share.
#pragma once

#include "backends/cpu/kernels/conv.h"

namespace flatgrad::kernels {

// Work is cut into about this many tasks where its shape allows, which keeps a few threads evenly
// busy, but none smaller than this many flops: some 10 us, against 1 us for a split.
inline constexpr int64_t kConvTasks = 16;
inline constexpr double kConvTaskFlops = 1e6;

inline int64_t WantedTasks(const ConvShape& shape) {
  return static_cast<int64_t>(std::clamp<double>(shape.flops() / kConvTaskFlops, 1, kConvTasks));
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
    call.workers.ForRanges(size, 4096, [&](int64_t begin, int64_t end, std::byte* /*scratch*/) {
      for (int64_t part = 1; part < parts; ++part) {
        const T* partial = Of(call, part);
        for (int64_t i = begin; i < end; ++i) call.result[i] += partial[i];
      }
    });
  }
};

// Hands `block` to the epilogue in pieces of the size that it runs best on.
inline void FinishInPieces(const Epilogue& epilogue, int64_t part, const Block& block,
                           std::byte* scratch) {
  constexpr int64_t kPieceElements = 8 << 10;
  const int64_t rows = EvenLength(block.rows, kPieceElements / block.columns);
  for (int64_t row = 0; row < block.rows; row += rows) {
    epilogue.Run(part,
                 {block.row + row, std::min(rows, block.rows - row), block.column, block.columns},
                 scratch);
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

}  // namespace flatgrad::kernels
