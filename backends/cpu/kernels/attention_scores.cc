#include "backends/cpu/kernels/attention_scores.h"

#include <cmath>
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

#if HWY_TARGET != HWY_SCALAR
// The sum of a vector's blocks of four lanes.
template <class Tag>
HWY_INLINE auto SumOfBlocks(Tag /*d*/, hn::Vec<Tag> v) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return v;
  } else {
    const hn::Half<Tag> half;
    return SumOfBlocks(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}
#endif

// Writes the sum of each vector's lanes, in a third of the steps that each would take alone.
HWY_INLINE void StoreSums(const V (&v)[4], float* to) {
#if HWY_TARGET == HWY_SCALAR
  for (int n = 0; n < 4; ++n) to[n] = hn::GetLane(v[n]);
#else
  const auto fold = [](V a, V b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(D(), a, b), hn::InterleaveUpper(D(), a, b));
  };
  hn::StoreU(SumOfBlocks(D(), fold(fold(v[0], v[2]), fold(v[1], v[3]))), hn::Full128<float>(), to);
#endif
}

HWY_FLATTEN void DotKeys(const float* q, int64_t rows, const Matrix<float>& k, int64_t keys,
                         int64_t depth, float* tile, const Footprint& next) {
  for (int64_t j = 0; j < keys; j += 4) {
    const float* key[4];
    for (int n = 0; n < 4; ++n) key[n] = k.From(std::min(j + n, keys - 1), 0).data;
    for (int64_t row = j; row < std::min(j + 4, keys); ++row) {
      for (int64_t byte = 0; byte < next.bytes; byte += kAlignmentBytes) {
        __builtin_prefetch(next.data + row * next.row_bytes + byte);
      }
    }
    for (int64_t i = 0; i < rows; ++i) {
      V sums[4] = {hn::Zero(D()), hn::Zero(D()), hn::Zero(D()), hn::Zero(D())};
      ForEachPiece(depth, [&](auto piece) HWY_ATTR {
        const V query = piece.Load(q + i * depth);
        for (int n = 0; n < 4; ++n) sums[n] = hn::MulAdd(query, piece.Load(key[n]), sums[n]);
      });
      StoreSums(sums, tile + i * kTileWidth + j);
    }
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

// Each step goes over all the rows, so that one row's chain of latencies overlaps the next row's.
void ExponentiateRows(float* tile, int64_t rows, int64_t columns, RunningSoftmax& softmax) {
  float maxima[kTileWidth];
  for (int64_t i = 0; i < rows; ++i) {
    V max = Splat(softmax.max[i]);
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      max = AtLeast(max, piece.LoadOr(kHidden, tile + i * kTileWidth));
    });
    maxima[i] = hn::GetLane(hn::MaxOfLanes(D(), max));
  }
  for (int64_t i = 0; i < rows; ++i, tile += kTileWidth) {
    const V shift = ShiftFor(Splat(maxima[i]));
    V sum = hn::Zero(D());
    ForEachPiece(columns, [&](auto piece) HWY_ATTR {
      const V weight = Weight(hn::Sub(piece.LoadOr(kHidden, tile), shift));
      Store(weight, tile + piece.at);
      sum = hn::Add(sum, weight);
    });
    const float old_max = std::exchange(softmax.max[i], maxima[i]);
    softmax.decay[i] = old_max == kHidden ? 0 : hn::GetLane(Weight(hn::Sub(Splat(old_max), shift)));
    softmax.sum[i] = softmax.sum[i] * softmax.decay[i] + hn::GetLane(hn::SumOfLanes(D(), sum));
  }
}

HWY_INLINE void DifferentiateVector(float* scores, float* d, V shift, V factor, V delta, V scale) {
  const V p = hn::Mul(Weight(hn::Sub(Load(scores), shift)), factor);
  // Where one key has all the weight, d and delta are one sum, rounded in two ways. Their
  // difference is noise, which keys large enough to saturate the softmax would magnify.
  const V share = hn::IfThenZeroElse(hn::Eq(p, Splat(1)), hn::Mul(p, scale));
  Store(hn::Mul(share, hn::Sub(Load(d), delta)), d);
  Store(p, scores);
}

void Differentiate(float* scores, float* d, int64_t rows, int64_t columns,
                   const QueryTerms& queries, float scale) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const V shift = Load(queries.shift + j);
    const V factor = Load(queries.factor + j);
    const V delta = Load(queries.delta + j);
    for (int64_t at = j; at < rows * kTileWidth; at += kTileWidth) {
      DifferentiateVector(scores + at, d + at, shift, factor, delta, Splat(scale));
    }
  }
}

void DifferentiateRows(float* scores, float* d, int64_t rows, int64_t columns,
                       const SoftmaxRow* softmax, const float* deltas) {
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t at = i * kTileWidth; at < i * kTileWidth + columns; at += kLanes) {
      DifferentiateVector(scores + at, d + at, Splat(softmax[i].shift), Splat(softmax[i].factor),
                          Splat(deltas[i]), Splat(1));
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
                                        DotKeys,
                                        Add,
                                        ReplaceUnseen,
                                        ScaleColumns,
                                        ExponentiateColumns,
                                        ExponentiateRows,
                                        ExponentiateToPairs<kHasPairs>,
                                        Differentiate,
                                        DifferentiateRows,
                                        Stream,
                                        EndStreams};
  return &kLoops;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(TargetScoreLoops);

const ScoreLoops& FindScoreLoops() { return *HWY_DYNAMIC_DISPATCH(TargetScoreLoops)(); }

}  // namespace flatgrad::kernels
#endif
