#include "backends/cpu/kernels/softmax.h"

#include <algorithm>
#include <cstdint>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/softmax.cc"
#include "hwy/foreach_target.h"
// Headers that are compiled once for each target come after foreach_target.h.
#include "backends/cpu/kernels/row_walk-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

constexpr int64_t kLanes = kLanesOf<float>;
constexpr float kMasked = -math::kInfinity;

// May miss a NaN, which reaches the result through the sum instead.
HWY_INLINE float Largest(const float* x, int64_t columns) {
  const RowTag d;
  RowVector largest = Splat(kMasked);
  int64_t at = 0;
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) {
    const auto low = hn::Max(hn::LoadU(d, x + at), hn::LoadU(d, x + at + kLanes));
    const auto high = hn::Max(hn::LoadU(d, x + at + 2 * kLanes), hn::LoadU(d, x + at + 3 * kLanes));
    largest = hn::Max(largest, hn::Max(low, high));
  }
  ForEachPiece(columns - at, [&](auto piece) HWY_ATTR {
    largest = hn::Max(largest, piece.LoadOr(kMasked, x + at));
  });
  return hn::GetLane(hn::MaxOfLanes(d, largest));
}

template <typename Piece>
HWY_INLINE RowVector ShiftedExp(Piece piece, const float* x, RowVector shift) {
  return ExpOfNonPositive(RowTag(), hn::Sub(piece.LoadOr(kMasked, x), shift));
}

// log_softmax(x) = (x - largest) - log_sum for a batch of rows. Adding the two first would lose
// log_sum beside a large x.
struct LogSums {
  HWY_ALIGN float largest[kMaxBatchRows];
  HWY_ALIGN float sum[kMaxBatchRows];
  HWY_ALIGN float log_sum[kMaxBatchRows];
};

HWY_FLATTEN HWY_NOINLINE void FindLogSums(const float* x, int64_t rows, int64_t columns,
                                          LogSums& batch) {
  const RowTag d;
  std::fill_n(batch.sum, kMaxBatchRows, 1.0F);
  for (int64_t r = 0; r < rows; ++r) batch.largest[r] = Largest(x + r * columns, columns);
  for (int64_t r = 0; r < rows; ++r) {
    const RowVector shift = Splat(batch.largest[r]);
    batch.sum[r] = static_cast<float>(SumPieces(
        columns, [&](auto piece) HWY_ATTR { return ShiftedExp(piece, x + r * columns, shift); }));
  }
  for (int64_t r = 0; r < rows; r += kLanes) {
    hn::Store(Log(d, hn::Load(d, batch.sum + r)), d, batch.log_sum + r);
  }
}

HWY_INLINE void SoftmaxBatch(const float* x, float* y, int64_t rows, int64_t columns) {
  float largest[kMaxBatchRows];
  float inverse_sums[kMaxBatchRows];
  RowVector tails[kMaxBatchRows];  // Loading what a partial store has just written would stall.
  for (int64_t r = 0; r < rows; ++r) largest[r] = Largest(x + r * columns, columns);
  for (int64_t r = 0; r < rows; ++r) {
    const RowVector shift = Splat(largest[r]);
    inverse_sums[r] = 1 / static_cast<float>(SumPieces(columns, [&](auto piece) HWY_ATTR {
                        const RowVector e = ShiftedExp(piece, x + r * columns, shift);
                        if constexpr (decltype(piece)::kIsTail) {
                          tails[r] = e;
                        } else {
                          piece.Store(e, y + r * columns);
                        }
                        return e;
                      }));
  }
  for (int64_t r = 0; r < rows; ++r) {
    const RowVector factor = Splat(inverse_sums[r]);
    float* row = y + r * columns;
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      piece.Store(hn::Mul(piece.kIsTail ? tails[r] : piece.Load(row), factor), row);
    });
  }
}

HWY_FLATTEN void Softmax(const float* x, float* y, int64_t rows, int64_t columns) {
  const int64_t step = BatchRows(columns);
  for (int64_t r = 0; r < rows; r += step) {
    SoftmaxBatch(x + r * columns, y + r * columns, std::min(step, rows - r), columns);
  }
}

HWY_FLATTEN void LogSoftmax(const float* x, float* y, int64_t rows, int64_t columns) {
  const int64_t step = BatchRows(columns);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    LogSums batch;
    FindLogSums(x, count, columns, batch);
    for (int64_t r = 0; r < count; ++r, x += columns, y += columns) {
      const RowVector largest = Splat(batch.largest[r]);
      const RowVector log_sum = Splat(batch.log_sum[r]);
      ForEachPiece(columns, [&](auto piece) HWY_ATTR {
        piece.Store(hn::Sub(hn::Sub(piece.Load(x), largest), log_sum), y);
      });
    }
  }
}

// dx = (upstream - sum(upstream * y)) * y.
HWY_FLATTEN void SoftmaxBp(const float* y, const float* upstream, float* dx, int64_t rows,
                           int64_t columns) {
  for (int64_t r = 0; r < rows; ++r, y += columns, upstream += columns, dx += columns) {
    const RowVector dot = Splat(static_cast<float>(SumPieces(
        columns, [&](auto piece) HWY_ATTR { return Chain(piece.Load(upstream), piece.Load(y)); })));
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      piece.Store(Chain(hn::Sub(piece.Load(upstream), dot), piece.Load(y)), dx);
    });
  }
}

// dx = upstream - sum(upstream) * exp(y).
HWY_FLATTEN void LogSoftmaxBp(const float* y, const float* upstream, float* dx, int64_t rows,
                              int64_t columns) {
  for (int64_t r = 0; r < rows; ++r, y += columns, upstream += columns, dx += columns) {
    const RowVector total = Splat(static_cast<float>(
        SumPieces(columns, [&](auto piece) HWY_ATTR { return piece.Load(upstream); })));
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      const RowVector probability = ExpOfNonPositive(RowTag(), piece.Load(y));
      piece.Store(hn::Sub(piece.Load(upstream), Chain(total, probability)), dx);
    });
  }
}

bool IsColumn(int64_t label, int64_t columns) { return label >= 0 && label < columns; }

void CrossEntropy(const float* x, const int64_t* labels, float* losses, SoftmaxScale* scales,
                  int64_t rows, int64_t columns) {
  const int64_t step = BatchRows(columns);
  for (int64_t first = 0; first < rows; first += step) {
    const int64_t count = std::min(step, rows - first);
    LogSums batch;
    FindLogSums(x + first * columns, count, columns, batch);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t r = first + i;
      if (scales != nullptr) scales[r] = {batch.largest[i], 1 / batch.sum[i]};
      if (losses == nullptr) continue;
      losses[r] = IsColumn(labels[r], columns)
                      ? batch.log_sum[i] - (x[r * columns + labels[r]] - batch.largest[i])
                      : 0;
    }
  }
}

// dx = upstream * (softmax(x) - one_hot(label)).
HWY_FLATTEN void CrossEntropyBp(const float* x, const int64_t* labels, const SoftmaxScale* scales,
                                const float* upstream, float* dx, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r, x += columns, dx += columns) {
    if (upstream[r] == 0 || !IsColumn(labels[r], columns)) {
      std::fill_n(dx, columns, 0.0F);
      continue;
    }
    const RowVector shift = Splat(scales[r].largest);
    const RowVector factor = Splat(upstream[r] * scales[r].inverse_sum);
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      piece.Store(hn::Mul(ShiftedExp(piece, x, shift), factor), dx);
    });
    dx[labels[r]] -= upstream[r];
  }
}

SoftmaxLoops Loops() {
  return {Softmax, SoftmaxBp, LogSoftmax, LogSoftmaxBp, CrossEntropy, CrossEntropyBp};
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(Loops);

SoftmaxLoops FindSoftmaxLoops() { return HWY_DYNAMIC_DISPATCH(Loops)(); }

}  // namespace flatgrad::kernels
#endif
