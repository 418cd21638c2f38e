#include "backends/cpu/kernels/mix_pairs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/mix_pairs.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/row_walk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

template <typename Piece>
HWY_INLINE RowVector Neighbours(Piece piece, const float* x) {
#if HWY_TARGET == HWY_SCALAR
  return Splat(x[piece.at ^ 1]);
#else
  return hn::Reverse2(RowTag(), piece.Load(x));
#endif
}

HWY_FLATTEN void MixRows(primitives::MixPairs mix, MixedRows from, float* to, int64_t rows,
                         int64_t columns) {
  const int64_t half = columns / 2;
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const float* x = from.data[0] + row * from.row_steps[0];
    const float* own = from.data[1] + row * from.row_steps[1];
    const float* other = from.data[2] + row * from.row_steps[2];
    const auto write = [&](auto piece, int64_t start, RowVector mates) HWY_ATTR {
      const auto times = [&](RowVector v, const float* by) HWY_ATTR {
        return mix.chains ? Chain(v, piece.Load(by + start)) : hn::Mul(v, piece.Load(by + start));
      };
      piece.Store(hn::Add(times(piece.Load(x + start), own), times(mates, other)), to + start);
    };
    if (mix.interleaved) {
      ForEachPiece(columns, [&](auto piece) HWY_ATTR { write(piece, 0, Neighbours(piece, x)); });
      continue;
    }
    ForEachPiece(half, [&](auto piece) HWY_ATTR {
      write(piece, 0, piece.Load(x + half));
      write(piece, half, piece.Load(x));
    });
  }
}

MixPairsLoop TargetMixPairsLoop() { return MixRows; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(TargetMixPairsLoop);

MixPairsLoop FindMixPairsLoop() { return HWY_DYNAMIC_DISPATCH(TargetMixPairsLoop)(); }

}  // namespace flatgrad::kernels
#endif
