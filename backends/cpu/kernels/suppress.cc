#include "backends/cpu/kernels/suppress.h"

#include <algorithm>
#include <tuple>

#include "base/memory.h"
#include "ops/primitives/order.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/suppress.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// `kept` has five rows, `step` apart: the boxes' four coordinates, and their areas.
template <typename T>
bool IsHidden(const T* box, const T* kept, int64_t step, int64_t count, T most_overlap) {
  const hn::ScalableTag<T> d;
  const auto zero = hn::Zero(d);
  const auto area = hn::Set(d, (box[2] - box[0]) * (box[3] - box[1]));
  for (int64_t at = 0; at < count; at += kLanesOf<T>) {
    const auto row = [&](int index) { return hn::Load(d, kept + index * step + at); };
    const auto shared = [&](int axis) {
      return AtLeast(hn::Sub(AtMost(row(axis + 2), hn::Set(d, box[axis + 2])),
                             AtLeast(row(axis), hn::Set(d, box[axis]))),
                     zero);
    };
    const auto both = hn::Mul(shared(0), shared(1));
    const auto overlap =
        hn::IfThenElseZero(hn::Gt(both, zero), hn::Div(both, hn::Sub(hn::Add(row(4), area), both)));
    const auto hides =
        hn::And(hn::FirstN(d, count - at), hn::Gt(overlap, hn::Set(d, most_overlap)));
    if (!hn::AllFalse(d, hides)) return true;
  }
  return false;
}

// Writes the positions of the scores that are over `least`, and returns their number.
template <typename T>
int64_t FindOver(const T* scores, int64_t count, T least, int64_t* positions) {
  const hn::ScalableTag<T> d;
  int64_t found = 0;
  for (int64_t first = 0; first < count; first += kLanesOf<T>) {
    const int64_t end = std::min(first + kLanesOf<T>, count);
    if (hn::AllFalse(d, hn::Gt(LoadPartial(d, scores + first, end - first), hn::Set(d, least))))
      continue;
    for (int64_t at = first; at < end; ++at) {
      positions[found] = at;
      found += static_cast<int64_t>(scores[at] > least);
    }
  }
  return found;
}

template <typename T>
using BoxLoops = std::pair<decltype(&IsHidden<T>), decltype(&FindOver<T>)>;

std::tuple<BoxLoops<float>, BoxLoops<double>> FindBoxLoops() {
  return {{IsHidden<float>, FindOver<float>}, {IsHidden<double>, FindOver<double>}};
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FindBoxLoops);

namespace {

constexpr int64_t kKeptRows = 5;
constexpr int64_t kMostLanes = 16;

}  // namespace

int64_t Suppression::ScratchBytes() const {
  return RoundUp(kKeptRows * RoundUp(most, kMostLanes) * SizeOf(scores.dtype) +
                     scores.shape[2] * SizeOf(kInt64),
                 kAlignmentBytes);
}

// The candidates form a heap, since the last of `most` boxes is often found among the first few.
void Suppression::Run(const std::byte* boxes, const std::byte* all_scores,
                      const std::byte* most_overlap, const std::byte* least_score, int64_t* kept,
                      const Workers& workers) const {
  const int64_t classes = scores.shape[1];
  const int64_t count = scores.shape[2];
  const int64_t step = RoundUp(most, kMostLanes);
  primitives::VisitFloat(scores.dtype, [&]<typename T>(T) {
    const auto typed = [](const std::byte* bytes) { return reinterpret_cast<const T*>(bytes); };
    const auto loops = std::get<sizeof(T) / 8>(HWY_DYNAMIC_DISPATCH(FindBoxLoops)());
    workers.For(scores.shape[0] * classes, [&](int64_t line, std::byte* scratch) {
      T* const rows = reinterpret_cast<T*>(scratch);
      auto* const heap = reinterpret_cast<int64_t*>(rows + kKeptRows * step);
      const T* const own = typed(all_scores) + line * count;
      int64_t left = count;
      if (least_score == nullptr) {
        std::iota(heap, heap + count, 0);
      } else {
        left = loops.second(own, count, *typed(least_score), heap);
      }
      const auto is_worse = [own](int64_t a, int64_t b) {
        return primitives::IsBelow(own[a], own[b]) ||
               (!primitives::IsBelow(own[b], own[a]) && a > b);
      };
      std::make_heap(heap, heap + left, is_worse);
      int64_t found = 0;
      while (left > 0 && found < most) {
        std::pop_heap(heap, heap + left--, is_worse);
        const T* const box = typed(boxes) + (line / classes * count + heap[left]) * 4;
        if (loops.first(box, rows, step, found, *typed(most_overlap))) continue;
        for (int64_t row = 0; row < kKeptRows; ++row) {
          T* const place = rows + row * step + found;
          if (found % kMostLanes == 0) std::fill_n(place, kMostLanes, T{0});  // For whole vectors.
          *place = row < 4 ? box[row] : (box[2] - box[0]) * (box[3] - box[1]);
        }
        kept[line * most + found++] = heap[left];
      }
      std::fill(kept + line * most + found, kept + (line + 1) * most, -1);
    });
  });
}

}  // namespace flatgrad::kernels
#endif
