#include "runtime/compile/exact_dtype.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "base/memory.h"
#include "base/threads.h"

namespace flatgrad::runtime {
namespace {

// Whether `misfit` gives 0 for every element. The inner loop has a fixed length and no branch, so
// that it becomes vector code.
template <typename Misfit>
bool AllFit(const float* next, const float* end, Misfit misfit) {
  constexpr int64_t kRun = 1024;
  uint32_t misfits = 0;
  for (; misfits == 0 && end - next >= kRun; next += kRun) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kRun; ++i) misfits |= misfit(next[i]);
  }
  for (; misfits == 0 && next < end; ++next) misfits = misfit(*next);
  return misfits == 0;
}

// Most tensors that do not fit show it in their first part, before any thread is called.
template <typename Misfit>
bool AllFit(const Tensor& tensor, Misfit misfit) {
  constexpr int64_t kPartElements = int64_t{1} << 15;  // About 5 us.
  const auto part_fits = [&](int64_t part) {
    const auto* data = tensor.data<float>();
    return AllFit(data + part * kPartElements,
                  data + std::min((part + 1) * kPartElements, tensor.size()), misfit);
  };
  std::atomic<bool> fits = part_fits(0);
  if (!fits || tensor.size() <= kPartElements) return fits;
  ForEachInParallel(DivideRoundingUp(tensor.size(), kPartElements) - 1, [&](size_t part) {
    if (fits && !part_fits(static_cast<int64_t>(part) + 1)) fits = false;
  });
  return fits;
}

}  // namespace

DType NarrowestExact(const Tensor& tensor) {
  if (tensor.dtype() != kFloat32) return tensor.dtype();
  if (AllFit(tensor, [](float x) { return std::bit_cast<uint32_t>(x) & 0xFFFF; })) return kBFloat16;
  // A float16 has 11 bits, and is a multiple of 2^-24, as all floats from 0.5 to 1 are.
  const auto not_float16 = [](float x) {
    const float size = std::abs(x);
    return (std::bit_cast<uint32_t>(x) & 0x1FFF) | static_cast<uint32_t>(size > 65504) |
           static_cast<uint32_t>(size + 0.5F - 0.5F != size);
  };
  return AllFit(tensor, not_float16) ? kFloat16 : kFloat32;
}

}  // namespace flatgrad::runtime
