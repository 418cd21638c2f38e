#include "backends/cpu/kernels/elimination.h"

#include "base/memory.h"
#include "ops/primitives/elimination.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/elimination.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

// With no fused multiply-add, so that a row which is a multiple of another still cancels exactly.
template <typename T>
primitives::SizeBits<T> SubtractMultiple(T* row, T factor, const T* other, int64_t count) {
  const hn::ScalableTag<T> d;
  const hn::RebindToSigned<decltype(d)> bits;
  const auto scale = hn::Set(d, factor);
  auto largest = hn::Zero(bits);
  int64_t at = 0;
  for (; at + kLanesOf<T> <= count; at += kLanesOf<T>) {
    const auto rest = hn::Sub(hn::LoadU(d, row + at), hn::Mul(scale, hn::LoadU(d, other + at)));
    hn::StoreU(rest, d, row + at);
    largest = hn::Max(largest, hn::BitCast(bits, hn::Abs(rest)));
  }
  if (const int64_t left = count - at; left > 0) {
    const auto rest = hn::IfThenElseZero(
        hn::FirstN(d, left),
        hn::Sub(LoadPartial(d, row + at, left), hn::Mul(scale, LoadPartial(d, other + at, left))));
    StorePartial(rest, d, row + at, left);
    largest = hn::Max(largest, hn::BitCast(bits, hn::Abs(rest)));
  }
  return hn::GetLane(hn::MaxOfLanes(bits, largest));
}

using Subtractions =
    std::tuple<decltype(&SubtractMultiple<float>), decltype(&SubtractMultiple<double>)>;

Subtractions FindSubtractions() { return {SubtractMultiple<float>, SubtractMultiple<double>}; }

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FindSubtractions);

int64_t EliminateScratchBytes(const TensorType& type) {
  const int64_t n = type.shape[1];
  return RoundUp(2 * n * SizeOf(kInt64) + n * n * SizeOf(type.dtype), kAlignmentBytes);
}

void Eliminate(const TensorType& type, bool cofactors, const std::byte* x, std::byte* result,
               const Workers& workers) {
  constexpr int64_t kPartElements = 1024;  // Some microseconds.
  constexpr int64_t kShortRow = 4;         // Elements. Up to here, scalars are faster.
  const int64_t n = type.shape[1];
  primitives::VisitFloat(type.dtype, [&]<typename T>(T) {
    const auto vectors = std::get<sizeof(T) / 8>(HWY_DYNAMIC_DISPATCH(FindSubtractions)());
    const auto subtract = [vectors](T* row, T factor, const T* other, int64_t count) {
      return count <= kShortRow ? primitives::SubtractMultiple(row, factor, other, count)
                                : vectors(row, factor, other, count);
    };
    const auto solve = [&](int64_t begin, int64_t end, std::byte* scratch) {
      auto* const lines = reinterpret_cast<int64_t*>(scratch);
      for (int64_t i = begin; i < end; ++i) {
        primitives::Eliminate{cofactors}.Solve(
            reinterpret_cast<const T*>(x) + i * n * n, n, reinterpret_cast<T*>(lines + 2 * n),
            lines, subtract, reinterpret_cast<T*>(result) + i * (cofactors ? n * n : 1));
      }
    };
    workers.ForRanges(type.shape[0], DivideRoundingUp(kPartElements, n * n), solve);
  });
}

}  // namespace flatgrad::kernels
#endif
