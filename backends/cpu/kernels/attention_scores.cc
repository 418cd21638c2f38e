#include "backends/cpu/kernels/attention_scores.h"

#include <cmath>
#include <limits>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention_scores.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/narrow_dots-inl.h"
#include "backends/cpu/kernels/row_walk-inl.h"
#include "backends/cpu/kernels/vector_math-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = RowTag;
using V = RowVector;
constexpr int64_t kLanes = kLanesOf<float>;
constexpr float kHidden = -math::kInfinity;

HWY_INLINE V Load(const float* from) { return hn::Load(D(), from); }
HWY_INLINE void Store(V v, float* to) { hn::Store(v, D(), to); }

// Calls visit(v) for vectors that hold each element of x, and nothing else, at least once.
template <typename T, typename Visit>
HWY_INLINE void ForEachVector(Matrix<T> x, int64_t rows, int64_t columns, const Visit& visit) {
  const hn::ScalableTag<T> d;
  if (x.steps.row == 0) rows = 1;
  if (x.steps.column == 0) columns = 1;
  if (x.steps.column != 1 && x.steps.row == 1) {
    x = x.Transposed();
    std::swap(rows, columns);
  }
  const int64_t last = columns - kLanesOf<T>;
  for (const T* row = x.data; rows > 0; --rows, row += x.steps.row) {
    if (x.steps.column != 1) {
      for (int64_t j = 0; j < columns; ++j) visit(hn::Set(d, row[j * x.steps.column]));
    } else if (last < 0) {
      visit(LoadPartialOr(hn::Set(d, *row), d, row, columns));
    } else {
      for (int64_t j = 0; j < last; j += kLanesOf<T>) visit(hn::LoadU(d, row + j));
      visit(hn::LoadU(d, row + last));
    }
  }
}

Extremes FloatExtremes(Matrix<float> x, int64_t rows, int64_t columns) {
  V least = Splat(*x.data);
  V greatest = least;
  auto has_nan = hn::FirstN(D(), 0);
  ForEachVector(x, rows, columns, [&](V v) HWY_ATTR {
    least = hn::Min(least, v);
    greatest = hn::Max(greatest, v);
    has_nan = hn::Or(has_nan, hn::IsNaN(v));
  });
  if (!hn::AllFalse(D(), has_nan)) return {NAN, NAN};
  return {hn::GetLane(hn::MinOfLanes(D(), least)), hn::GetLane(hn::MaxOfLanes(D(), greatest))};
}

// Any byte but 0 counts as 1.
Extremes ByteExtremes(Matrix<uint8_t> x, int64_t rows, int64_t columns) {
  const hn::ScalableTag<uint8_t> d;
  auto least = hn::Set(d, *x.data);
  auto greatest = least;
  ForEachVector(x, rows, columns, [&](auto v) HWY_ATTR {
    least = hn::Min(least, v);
    greatest = hn::Max(greatest, v);
  });
  return {hn::AllFalse(d, hn::Eq(least, hn::Zero(d))) ? 1.0F : 0.0F,
          hn::AllTrue(d, hn::Eq(greatest, hn::Zero(d))) ? 0.0F : 1.0F};
}

// Calls visit(offset in the tile, column) for each vector.
template <typename Visit>
HWY_INLINE void ForEachOffset(int64_t rows, int64_t columns, const Visit& visit) {
  for (int64_t j = 0; j < columns; j += kLanes) {
#pragma GCC unroll 2
    for (int64_t i = 0; i < rows; ++i) visit(i * kTileWidth + j, j);
  }
}

void Add(float* tile, const float* terms, int64_t rows, int64_t columns) {
  ForEachOffset(rows, columns, [&](int64_t at, int64_t) HWY_ATTR {
    Store(hn::Add(Load(tile + at), Load(terms + at)), tile + at);
  });
}

void ReplaceUnseen(float* tile, const uint8_t* seen, float by, int64_t rows, int64_t columns) {
  const hn::RebindToSigned<D> words;
  ForEachOffset(rows, columns, [&](int64_t at, int64_t) HWY_ATTR {
    const auto flags = hn::PromoteTo(words, hn::LoadU(hn::Rebind<uint8_t, D>(), seen + at));
    const auto unseen = hn::RebindMask(D(), hn::Eq(flags, hn::Zero(words)));
    Store(hn::IfThenElse(unseen, Splat(by), Load(tile + at)), tile + at);
  });
}

void ScaleColumns(float* HWY_RESTRICT tile, const float* factors, int64_t rows, int64_t columns) {
  ForEachOffset(rows, columns, [&](int64_t at, int64_t j) HWY_ATTR {
    Store(hn::Mul(Load(tile + at), Load(factors + j)), tile + at);
  });
}

void DotRows(const Matrix<float>& a, const Matrix<float>& b, int64_t rows, int64_t columns,
             float* sums) {
  for (int64_t i = 0; i < rows; ++i) {
    V sum = hn::Zero(D());
    float rest = 0;
    if (a.steps.column == 1 && b.steps.column == 1) {
      ForEachPiece(columns, [&](auto piece) HWY_ATTR {
        sum = hn::MulAdd(piece.Load(a.From(i, 0).data), piece.Load(b.From(i, 0).data), sum);
      });
    } else {
      for (int64_t j = 0; j < columns; ++j) rest += *a.From(i, j).data * *b.From(i, j).data;
    }
    sums[i] = rest + hn::GetLane(hn::SumOfLanes(D(), sum));
  }
}

// e^x for x <= 0 or NaN, and 0 below -87. It takes fewer steps than ExpOfNonPositive: its relative
// error grows with |x|, to 2e-6 at the end, but so does that of a score. The fits are 2^f on |f| <=
// 1/2, to 9.3e-8, and for a weight that is rounded to bfloat16, to 1e-4.
template <bool kRough = false>
HWY_INLINE V Weight(V x) {
  const V rounded = hn::MulAdd(x, Splat(math::kLog2E), Splat(math::kRounder));
  const V f = hn::MulAdd(x, Splat(math::kLog2E), hn::Sub(Splat(math::kRounder), rounded));
  const V near_one = kRough ? Polynomial(D(), f, 1.0F, 6.932829e-01F, 2.4221095e-01F, 5.500893e-02F)
                            : Polynomial(D(), f, 1.0F, 6.93147e-01F, 2.4022247e-01F, 5.5507112e-02F,
                                         9.671294e-03F, 1.3269407e-03F);
  return hn::IfThenZeroElse(hn::Lt(x, Splat(-math::kNormalExpLimit)),
                            hn::Mul(near_one, math::PowerOfTwo(D(), rounded)));
}

HWY_INLINE V ShiftFor(V max) { return hn::IfThenZeroElse(hn::Eq(max, Splat(kHidden)), max); }

// Brings the softmaxes of the columns up to date. exponentiate(column, shift) does a vector of
// them, and returns its sums. Maxima miss a NaN, which still reaches the sum.
template <typename Exponentiate>
HWY_INLINE void AdvanceColumns(const float* tile, int64_t rows, int64_t columns,
                               RunningSoftmax& softmax, const Exponentiate& exponentiate) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const V old_max = Load(softmax.max + j);
    V maxima[4] = {old_max, old_max, old_max, old_max};
    int64_t i = 0;
    for (; i + 4 <= rows; i += 4) {
      for (int n = 0; n < 4; ++n)
        maxima[n] = AtLeast(maxima[n], Load(tile + (i + n) * kTileWidth + j));
    }
    V max = AtLeast(AtLeast(maxima[0], maxima[1]), AtLeast(maxima[2], maxima[3]));
    for (; i < rows; ++i) max = AtLeast(max, Load(tile + i * kTileWidth + j));
    const V shift = ShiftFor(max);
    const V decay = Weight(hn::Sub(old_max, shift));
    Store(hn::MulAdd(Load(softmax.sum + j), decay, exponentiate(j, shift)), softmax.sum + j);
    Store(max, softmax.max + j);
    Store(decay, softmax.decay + j);
  }
}

void ExponentiateColumns(float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax) {
  AdvanceColumns(tile, rows, columns, softmax, [=](int64_t j, V shift) HWY_ATTR {
    V sum = hn::Zero(D());
#pragma GCC unroll 2
    for (int64_t i = 0; i < rows; ++i) {
      const V weight = Weight(hn::Sub(Load(tile + i * kTileWidth + j), shift));
      Store(weight, tile + i * kTileWidth + j);
      sum = hn::Add(sum, weight);
    }
    return sum;
  });
}

template <bool kPairs>
void ExponentiateToPairs(const float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax,
                         float* pairs) {
  if constexpr (kPairs) {
    AdvanceColumns(tile, rows, columns, softmax, [=](int64_t j, V shift) HWY_ATTR {
      const auto weight = [&](int64_t i) HWY_ATTR {
        return Weight</*kRough=*/true>(hn::Sub(Load(tile + i * kTileWidth + j), shift));
      };
      V sum = hn::Zero(D());
      for (int64_t i = 0; i < rows; i += 2) {
        const V first = weight(i);
        const V second = i + 1 < rows ? weight(i + 1) : hn::Zero(D());
        Store(PairAcross(first, second), pairs + i / 2 * kTileWidth + j);
        sum = hn::Add(sum, hn::Add(first, second));
      }
      return sum;
    });
  }
}

void ExponentiateRows(float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax) {
  for (int64_t i = 0; i < rows; ++i, tile += kTileWidth) {
    const V old_max = Splat(softmax.max[i]);
    V max = old_max;
    ForEachPiece(columns,
                 [&](auto piece) HWY_ATTR { max = AtLeast(max, piece.LoadOr(kHidden, tile)); });
    max = hn::MaxOfLanes(D(), max);
    const V shift = ShiftFor(max);
    V sum = hn::Zero(D());
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      const V weight = Weight(hn::Sub(piece.LoadOr(kHidden, tile), shift));
      Store(weight, tile + piece.at);
      sum = hn::Add(sum, weight);
    });
    softmax.max[i] = hn::GetLane(max);
    softmax.decay[i] = hn::GetLane(Weight(hn::Sub(old_max, shift)));
    softmax.sum[i] = softmax.sum[i] * softmax.decay[i] + hn::GetLane(hn::SumOfLanes(D(), sum));
  }
}

void Differentiate(float* HWY_RESTRICT scores, float* HWY_RESTRICT d, int64_t rows, int64_t columns,
                   const QueryTerms& queries, float scale) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const V shift = Load(queries.shift + j);
    const V factor = Load(queries.factor + j);
    const V delta = Load(queries.delta + j);
    for (int64_t at = j; at < rows * kTileWidth; at += kTileWidth) {
      const V p = hn::Mul(Weight(hn::Sub(Load(scores + at), shift)), factor);
      // Where one key has all the weight, d and delta are one sum, rounded in two ways. Their
      // difference is noise, which keys large enough to saturate the softmax would magnify.
      const V share = hn::IfThenZeroElse(hn::Eq(p, Splat(1)), hn::Mul(p, Splat(scale)));
      Store(p, scores + at);
      Store(hn::Mul(share, hn::Sub(Load(d + at), delta)), d + at);
    }
  }
}

void Stream(float* to, const Matrix<float>& from, int64_t rows, int64_t columns) {
  constexpr int64_t kElementsAhead = 1024;  // Half or twice as far is a tenth slower.
  const int64_t ahead = DivideRoundingUp(kElementsAhead, columns) * from.steps.row;
  const bool aligned = columns % kLanes == 0 && reinterpret_cast<uintptr_t>(to) % sizeof(V) == 0;
  const float* row = from.data;
  for (const int64_t step = from.steps.row; rows > 0; --rows, row += step, to += columns) {
    if (!aligned) {
      std::copy_n(row, columns, to);
      continue;
    }
    for (int64_t j = 0; j < columns; j += kLanes) {
      __builtin_prefetch(row + ahead + j, 0, 2);
      hn::Stream(hn::LoadU(D(), row + j), D(), to + j);
    }
  }
}

void EndStreams() { hwy::FlushStream(); }

const ScoreLoops* TargetScoreLoops() {
  static constexpr ScoreLoops kLoops = {FloatExtremes,
                                        ByteExtremes,
                                        DotRows,
                                        Add,
                                        ReplaceUnseen,
                                        ScaleColumns,
                                        ExponentiateColumns,
                                        ExponentiateRows,
                                        ExponentiateToPairs<kHasPairs>,
                                        Differentiate,
                                        Stream,
                                        EndStreams};
  return &kLoops;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

RunningSoftmax::RunningSoftmax() {
  std::ranges::fill(max, -std::numeric_limits<float>::infinity());
  std::ranges::fill(sum, 0.0F);
}

HWY_EXPORT(TargetScoreLoops);

const ScoreLoops& FindScoreLoops() { return *HWY_DYNAMIC_DISPATCH(TargetScoreLoops)(); }

}  // namespace flatgrad::kernels
#endif
