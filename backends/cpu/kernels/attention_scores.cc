#include "backends/cpu/kernels/attention_scores.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention_scores.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

using D = hn::ScalableTag<float>;
using V = hn::Vec<D>;
constexpr int64_t kLanes = kLanesOf<float>;
constexpr float kHidden = -math::kInfinity;

// The rows of a tile's mask as adjacent floats, converted only if they must be.
class MaskRows {
 public:
  explicit MaskRows(const ScoreTile& tile) : tile_(tile) {}

  // Null if there is no mask.
  HWY_INLINE const float* Row(int64_t row) {
    if (tile_.mask_kind == MaskKind::kNone) return nullptr;
    const int64_t offset = row * tile_.mask_steps.row;
    const int64_t step = tile_.mask_steps.column;
    const float* numbers = reinterpret_cast<const float*>(tile_.mask);
    if (tile_.mask_kind == MaskKind::kAdditive && step == 1) return numbers + offset;
    if (row > 0 && tile_.mask_steps.row == 0) return converted_;
    if (tile_.mask_kind == MaskKind::kAdditive) {
      for (int64_t j = 0; j < tile_.keys; ++j) converted_[j] = numbers[offset + j * step];
    } else {
      const uint8_t* HWY_RESTRICT seen = reinterpret_cast<const uint8_t*>(tile_.mask) + offset;
      for (int64_t j = 0; j < tile_.keys; ++j) converted_[j] = seen[j * step] != 0 ? 0 : kHidden;
    }
    return converted_;
  }

 private:
  const ScoreTile tile_;
  float converted_[kMaxTileKeys];
};

int64_t VisibleKeys(const ScoreTile& tile, int64_t row) {
  return std::clamp<int64_t>(tile.diagonal + row + 1, 0, tile.keys);
}

// A bool mask hides even a product that is NaN.
HWY_INLINE V Masked(V score, V mask, MaskKind kind) {
  if (kind == MaskKind::kAdditive) return hn::Add(score, mask);
  return hn::IfThenElse(hn::Eq(mask, hn::Zero(D())), score, mask);
}

// Scales and masks the first `count` products, hides the rest of their last vector, and returns the
// maxima of the lanes. A NaN may be missed here, but still reaches the sum.
HWY_INLINE V MakeScores(float* scores, int64_t count, float scale, const float* mask,
                        MaskKind kind) {
  const V factor = hn::Set(D(), scale);
  V max = hn::Set(D(), kHidden);
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes) {
    V score = hn::Mul(hn::LoadU(D(), scores + j), factor);
    if (mask != nullptr) score = Masked(score, hn::LoadU(D(), mask + j), kind);
    hn::StoreU(score, D(), scores + j);
    max = AtLeast(max, score);
  }
  if (j == count) return max;
  const auto within = hn::FirstN(D(), count - j);
  V score = hn::Mul(hn::IfThenElseZero(within, hn::LoadU(D(), scores + j)), factor);
  if (mask != nullptr) score = Masked(score, LoadPartial(D(), mask + j, count - j), kind);
  score = hn::IfThenElse(within, score, hn::Set(D(), kHidden));
  hn::StoreU(score, D(), scores + j);
  return AtLeast(max, score);
}

HWY_INLINE void ZeroFrom(float* row, int64_t begin, int64_t end) {
  for (int64_t j = RoundUp(begin, kLanes); j < end; j += kLanes)
    hn::StoreU(hn::Zero(D()), D(), row + j);
}

void ScaleRow(float* row, int64_t count, float factor) {
  const V by = hn::Set(D(), factor);
  int64_t j = 0;
  for (; j + kLanes <= count; j += kLanes)
    hn::StoreU(hn::Mul(hn::LoadU(D(), row + j), by), D(), row + j);
  if (j == count) return;
  StorePartial(hn::Mul(LoadPartial(D(), row + j, count - j), by), D(), row + j, count - j);
}

bool AllFinite(const float* rows, int64_t row_step, int64_t count, int64_t width) {
  auto finite = hn::FirstN(D(), kLanes);
  for (const float* row = rows; count > 0; --count, row += row_step) {
    int64_t j = 0;
    for (; j + kLanes <= width; j += kLanes) {
      finite = hn::And(finite, hn::IsFinite(hn::LoadU(D(), row + j)));
    }
    if (j < width) finite = hn::And(finite, hn::IsFinite(LoadPartial(D(), row + j, width - j)));
  }
  return hn::AllTrue(D(), finite);
}

// Two loops over the rows, so that one row's chain of latencies overlaps the next row's work.
void Exponentiate(const ScoreTile& tile, RunningSoftmax* rows, bool first, float* y, int64_t y_step,
                  int64_t width) {
  MaskRows masks(tile);
  float maxima[kMaxTileQueries];
  for (int64_t i = 0; i < tile.queries; ++i) {
    const V max = MakeScores(tile.scores + i * tile.row_step, VisibleKeys(tile, i), tile.scale,
                             masks.Row(i), tile.mask_kind);
    maxima[i] = hn::GetLane(hn::MaxOfLanes(D(), max));
  }
  for (int64_t i = 0; i < tile.queries; ++i) {
    const float max = first ? maxima[i] : std::max(maxima[i], rows[i].max);
    const V shift = hn::Set(D(), max == kHidden ? 0 : max);
    float* scores = tile.scores + i * tile.row_step;
    const int64_t count = VisibleKeys(tile, i);
    V sums = hn::Zero(D());
    for (int64_t j = 0; j < count; j += kLanes) {
      const V weight = ExpOfNonPositive(D(), hn::Sub(hn::LoadU(D(), scores + j), shift));
      hn::StoreU(weight, D(), scores + j);
      sums = hn::Add(sums, weight);
    }
    ZeroFrom(scores, count, tile.keys);
    float sum = hn::GetLane(hn::SumOfLanes(D(), sums));
    if (!first && rows[i].max == max) {
      sum += rows[i].sum;
    } else if (!first) {
      const float decay =
          hn::GetLane(ExpOfNonPositive(D(), hn::Sub(hn::Set(D(), rows[i].max), shift)));
      sum += rows[i].sum * decay;
      ScaleRow(y + i * y_step, width, decay);
    }
    rows[i] = {max, sum};
  }
}

void Differentiate(const ScoreTile& tile, const SoftmaxRow* rows, const float* deltas, float* d,
                   float* d_mask, int64_t d_mask_step) {
  MaskRows masks(tile);
  const V scale = hn::Set(D(), tile.scale);
  for (int64_t i = 0; i < tile.queries; ++i) {
    float* scores = tile.scores + i * tile.row_step;
    float* gradients = d + i * tile.row_step;
    const int64_t count = VisibleKeys(tile, i);
    MakeScores(scores, count, tile.scale, masks.Row(i), tile.mask_kind);
    const V shift = hn::Set(D(), rows[i].shift);
    const V factor = hn::Set(D(), rows[i].factor);
    const V delta = hn::Set(D(), deltas[i]);
    for (int64_t j = 0; j < count; j += kLanes) {
      const V score = hn::LoadU(D(), scores + j);
      const auto hidden = hn::Eq(score, hn::Set(D(), kHidden));
      const V p =
          hn::IfThenZeroElse(hidden, hn::Mul(ExpOfNonPositive(D(), hn::Sub(score, shift)), factor));
      // Where one key has all the weight, d and delta are one sum, rounded in two orders. Their
      // difference is noise, which keys large enough to saturate the softmax would magnify.
      const V share = hn::IfThenZeroElse(hn::Eq(p, hn::Set(D(), 1.0F)), p);
      const V gradient =
          hn::IfThenZeroElse(hidden, hn::Mul(share, hn::Sub(hn::LoadU(D(), gradients + j), delta)));
      hn::StoreU(p, D(), scores + j);
      hn::StoreU(hn::Mul(gradient, scale), D(), gradients + j);
      if (d_mask != nullptr) {
        StorePartial(gradient, D(), d_mask + i * d_mask_step + j, std::min(kLanes, count - j));
      }
    }
    ZeroFrom(scores, count, tile.keys);
    ZeroFrom(gradients, count, tile.keys);
  }
}

const ScoreLoops* TargetScoreLoops() {
  static constexpr ScoreLoops kLoops = {Exponentiate, ScaleRow, AllFinite, Differentiate};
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
