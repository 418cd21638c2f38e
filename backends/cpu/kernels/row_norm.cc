#include "backends/cpu/kernels/row_norm.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/reduce.h"
#include "backends/cpu/kernels/row_parts.h"
#include "base/memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/row_norm.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/row_walk-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// For the rare row whose sums leave the range of float32.
HWY_NOINLINE RowMoments MomentsInFloat64(const float* x, const RowNorm& norm, double share) {
  const double mean = norm.centred ? std::accumulate(x, x + norm.columns, 0.0) * share : 0;
  double squares = 0;
  for (int64_t i = 0; i < norm.columns; ++i) squares += (x[i] - mean) * (x[i] - mean);
  const auto rough = static_cast<float>(mean);
  return {rough, static_cast<float>(mean - rough),
          static_cast<float>(1 / std::sqrt(squares * share + norm.epsilon))};
}

// The mean of the deviations from a rough mean corrects both moments.
HWY_INLINE RowMoments MomentsAbout(float mean, const float* x, const RowNorm& norm, double share) {
  const SumPair sums = SumPairs(norm.columns, [&](auto piece) HWY_ATTR {
    const RowVector deviation = hn::Sub(piece.Load(x), Splat(mean));
    return TermPair{deviation, hn::Mul(deviation, deviation)};
  });
  const double rest = norm.centred ? sums.first * share : 0;
  const auto variance = static_cast<float>(std::max(sums.second * share - rest * rest, 0.0));
  const float padded = variance + norm.epsilon;
  if (HWY_UNLIKELY(!std::isnormal(padded))) return MomentsInFloat64(x, norm, share);
  return {mean, static_cast<float>(rest), 1 / std::sqrt(padded)};
}

struct Normalizer {
  HWY_INLINE explicit Normalizer(const RowMoments& moments)
      : mean(Splat(moments.mean)),
        rest(Splat(moments.mean_rest)),
        factor(Splat(moments.inverse_deviation)) {}
  HWY_INLINE RowVector operator()(RowVector x) const {
    return hn::Mul(hn::Sub(hn::Sub(x, mean), rest), factor);
  }

  RowVector mean;
  RowVector rest;
  RowVector factor;
};

HWY_INLINE void WriteRow(const float* x, const float* scale, const float* bias,
                         const RowMoments& moments, float* y, int64_t columns) {
  const Normalizer normalize(moments);
  if (scale == nullptr) {
    ForEachPiece(columns, [&](auto piece) HWY_ATTR { piece.Store(normalize(piece.Load(x)), y); });
    return;
  }
  ForEachPiece(columns, [&](auto piece) HWY_ATTR {
    piece.Store(hn::MulAdd(normalize(piece.Load(x)), piece.Load(scale), piece.Load(bias)), y);
  });
}

HWY_FLATTEN void ForwardRows(RowNorm norm, RowNormOperands operands, int64_t begin, int64_t end) {
  const int64_t columns = norm.columns;
  const double share = 1 / static_cast<double>(columns);
  const int64_t step = BatchRows(columns);
  for (int64_t first = begin; first < end; first += step) {
    const int64_t count = std::min(step, end - first);
    const float* x = operands.x + first * columns;
    RowMoments batch[kMaxBatchRows];
    for (int64_t r = 0; r < count; ++r) {
      const auto load = [&](auto piece) HWY_ATTR { return piece.Load(x + r * columns); };
      batch[r].mean = norm.centred ? static_cast<float>(SumPieces(columns, load) * share) : 0;
    }
    for (int64_t r = 0; r < count; ++r) {
      batch[r] = MomentsAbout(batch[r].mean, x + r * columns, norm, share);
      if (operands.moments != nullptr) operands.moments[first + r] = batch[r];
    }
    for (int64_t r = 0; r < count && operands.y != nullptr; ++r) {
      WriteRow(x + r * columns, operands.scale, operands.bias, batch[r],
               operands.y + (first + r) * columns, columns);
    }
  }
}

// With n the normalised row and h = upstream * scale,
//   dx = (h - mean(h) - n * mean(h * n)) * inverse_deviation,
// without mean(h) if it is not centred. If kSums, dscale and dbias are added to the two rows of
// `sums`, which are padded to whole vectors.
template <bool kScaled, bool kSums>
HWY_INLINE void BackwardRow(const RowNorm& norm, const RowNormBpOperands& operands, int64_t row,
                            float* sums, int64_t sums_step) {
  const int64_t columns = norm.columns;
  const float* x = operands.x + row * columns;
  const float* upstream = operands.upstream + row * columns;
  const Normalizer normalize(operands.moments[row]);
  const auto scaled = [&](auto piece, RowVector g)
                          HWY_ATTR { return kScaled ? hn::Mul(g, piece.Load(operands.scale)) : g; };
  const SumPair totals = SumPairs(columns, [&](auto piece) HWY_ATTR {
    const RowVector g = piece.Load(upstream);
    const RowVector n = normalize(piece.Load(x));
    if constexpr (kSums) {
      const WholePiece whole{piece.at};
      whole.Store(hn::Add(whole.Load(sums), Chain(g, n)), sums);
      whole.Store(hn::Add(whole.Load(sums + sums_step), g), sums + sums_step);
    }
    const RowVector h = scaled(piece, g);
    return TermPair{h, hn::Mul(h, n)};
  });
  if (operands.dx == nullptr) return;
  float* dx = operands.dx + row * columns;
  if (std::isnan(totals.second) &&
      std::all_of(upstream, upstream + columns, [](float g) { return g == 0; })) {
    std::fill_n(dx, columns, 0.0F);
    return;
  }
  const double share = 1 / static_cast<double>(columns);
  const RowVector offset = Splat(norm.centred ? static_cast<float>(totals.first * share) : 0);
  const RowVector slope = Splat(static_cast<float>(totals.second * share));
  ForEachPiece(columns, [&](auto piece) HWY_ATTR {
    const RowVector centred = hn::Sub(scaled(piece, piece.Load(upstream)), offset);
    piece.Store(hn::Mul(hn::NegMulAdd(normalize(piece.Load(x)), slope, centred), normalize.factor),
                dx);
  });
}

HWY_FLATTEN void BackwardRows(RowNorm norm, RowNormBpOperands operands, int64_t begin, int64_t end,
                              float* sums, int64_t sums_step) {
  for (int64_t row = begin; row < end; ++row) {
    if (sums != nullptr) {
      BackwardRow<true, true>(norm, operands, row, sums, sums_step);
    } else if (operands.scale != nullptr) {
      BackwardRow<true, false>(norm, operands, row, nullptr, 0);
    } else {
      BackwardRow<false, false>(norm, operands, row, nullptr, 0);
    }
  }
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(ForwardRows);
HWY_EXPORT(BackwardRows);

namespace {

constexpr int64_t kRowsPerFloatSum = 64;  // Then the sums move to float64.

constexpr int64_t kBlockElements = 3072;    // For an epilogue: x and y stay in the L1 cache.
constexpr int64_t kFinishedPerPart = 4096;  // Sums of columns that are added up, in about 2 us.

// Each part keeps its own sums, such as dscale and dbias, so parts are few and have enough rows to
// repay that.
int64_t RowsPerSummingPart(const RowNorm& norm) {
  return std::max({RowsPerPart(norm.columns), int64_t{16}, DivideRoundingUp(norm.rows, 64)});
}

int64_t SummingParts(const RowNorm& norm) {
  return DivideRoundingUp(norm.rows, RowsPerSummingPart(norm));
}

int64_t PaddedColumns(const RowNorm& norm) { return RoundUp(norm.columns, 16); }

}  // namespace

int64_t RowNormEpilogueParts(const RowNorm& norm) { return SummingParts(norm); }

void NormalizeRows(const RowNorm& norm, const RowNormOperands& operands, const Workers& workers) {
  const Epilogue* epilogue = operands.epilogue;
  const int64_t grain = epilogue != nullptr && epilogue->HasSums()
                            ? RowsPerSummingPart(norm)
                            : RowsPerThreadPart(norm.rows, norm.columns, workers.threads());
  const int64_t block =
      epilogue != nullptr ? DivideRoundingUp(kBlockElements, norm.columns) : grain;
  workers.ForRanges(norm.rows, grain, [&](int64_t begin, int64_t end, std::byte* scratch) {
    for (int64_t row = begin; row < end; row += block) {
      const int64_t last = std::min(end, row + block);
      HWY_DYNAMIC_DISPATCH(ForwardRows)(norm, operands, row, last);
      if (epilogue != nullptr)
        epilogue->Run(begin / grain, {row, last - row, 0, norm.columns}, scratch);
    }
  });
}

int64_t RowNormBpScratchBytes(const RowNorm& norm) {
  return SummingParts(norm) * 2 * PaddedColumns(norm) * int64_t{sizeof(double)};
}

int64_t RowNormBpThreadScratchBytes(const RowNorm& norm) {
  return 2 * PaddedColumns(norm) * int64_t{sizeof(float)};
}

void NormalizeRowsBp(const RowNorm& norm, const RowNormBpOperands& operands, std::byte* scratch,
                     const Workers& workers) {
  if (operands.dscale == nullptr && operands.dbias == nullptr) {
    workers.ForRanges(norm.rows, RowsPerThreadPart(norm.rows, norm.columns, workers.threads()),
                      [&](int64_t begin, int64_t end, std::byte*) {
                        HWY_DYNAMIC_DISPATCH(BackwardRows)(norm, operands, begin, end, nullptr, 0);
                      });
    return;
  }
  const ReduceLoops sum = FindReduceLoops(ReduceOp::kSum, kFloat32);
  const int64_t step = PaddedColumns(norm);
  const int64_t step_bytes = step * int64_t{sizeof(double)};
  const int64_t grain = RowsPerSummingPart(norm);
  workers.ForRanges(norm.rows, grain, [&](int64_t begin, int64_t end, std::byte* own) {
    std::byte* totals = scratch + begin / grain * 2 * step_bytes;
    auto* sums = reinterpret_cast<float*>(own);
    sum.start(totals, 2 * step);
    for (int64_t row = begin; row < end; row += kRowsPerFloatSum) {
      const int64_t last = std::min(end, row + kRowsPerFloatSum);
      std::fill_n(sums, 2 * step, 0.0F);
      HWY_DYNAMIC_DISPATCH(BackwardRows)(norm, operands, row, last, sums, step);
      sum.fold_columns(totals, 1, {own, 0}, 1, 2 * step);
    }
  });
  const int64_t parts = SummingParts(norm);
  const auto finish = [&](int64_t begin, int64_t end, std::byte*) {
    for (const auto& [out, row] : {std::pair(operands.dscale, 0), std::pair(operands.dbias, 1)}) {
      if (out == nullptr) continue;
      sum.finish(reinterpret_cast<std::byte*>(out + begin),
                 scratch + row * step_bytes + begin * int64_t{sizeof(double)}, end - begin, parts,
                 2 * step);
    }
  };
  workers.ForRanges(norm.columns, RoundUp(DivideRoundingUp(kFinishedPerPart, parts), 16), finish);
}

}  // namespace flatgrad::kernels
#endif
