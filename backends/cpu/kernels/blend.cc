#include "backends/cpu/kernels/blend.h"

#include <algorithm>
#include <array>

#include "base/memory.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kPartProducts = 1 << 15;  // Some microseconds, well above a task's cost.
constexpr int64_t kPartColumns = 64;        // Whole cache lines, so that threads share few.

template <typename T>
void AddScaled(const T* __restrict from, T factor, int64_t count, T* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
}

// Rows may meet in one entry, so threads take columns apart and each sum keeps its order.
template <typename T, int64_t kWidth>
void SpreadRows(const Blending& blending, const int64_t* indices, const T* weights, const T* rows,
                T* table, const Workers& workers) {
  const auto width = [given = blending.width] { return kWidth > 0 ? kWidth : given; };
  const int64_t blocks = DivideRoundingUp(width(), kPartColumns);
  std::fill_n(table, blending.batch * blending.size * width(), T{0});
  workers.For(blending.batch * blocks, [&](int64_t part, std::byte*) {
    const int64_t begin = part / blocks * blending.count;
    const int64_t column = kWidth > 0 ? 0 : part % blocks * kPartColumns;
    blending.ForEachTap(
        indices, begin, begin + blending.count, [&](int64_t row, int64_t tap, int64_t entry) {
          AddScaled(rows + row * width() + column, weights[tap],
                    std::min(kPartColumns, width() - column), table + entry * width() + column);
        });
  });
}

// kWidth is 0, unless the width is so small that a loop over it would cost more than its
// arithmetic.
template <typename T, int64_t kWidth>
void BlendAs(const Blending& blending, BlendPart part, const int64_t* indices, const T* first,
             const T* second, T* result, const Workers& workers) {
  if (part == BlendPart::kTable) {
    return SpreadRows<T, kWidth>(blending, indices, first, second, result, workers);
  }
  const auto width = [given = blending.width] { return kWidth > 0 ? kWidth : given; };
  const auto sum_row = [&](int64_t row) {
    T narrow[std::max<int64_t>(kWidth, 1)];  // These stay in registers.
    T* const sums = kWidth > 0 ? narrow : result + row * width();
    std::fill_n(sums, width(), T{0});
    blending.ForEachTap(indices, row, row + 1, [&](int64_t, int64_t tap, int64_t entry) {
      AddScaled(first + entry * width(), second[tap], width(), sums);
    });
    std::copy_n(narrow, kWidth, result + row * kWidth);
  };
  const auto weigh_entry = [&](int64_t row, int64_t tap, int64_t entry) {
    T sum = 0;
    for (int64_t i = 0; i < width(); ++i)
      sum += first[entry * width() + i] * second[row * width() + i];
    result[tap] = sum;
  };
  const int64_t grain = 1 + kPartProducts / (1 + blending.taps * width());
  workers.ForRanges(blending.batch * blending.count, grain,
                    [&](int64_t begin, int64_t end, std::byte*) {
                      if (part == BlendPart::kRows) {
                        for (int64_t row = begin; row < end; ++row) sum_row(row);
                        return;
                      }
                      std::fill(result + begin * blending.taps, result + end * blending.taps, T{0});
                      blending.ForEachTap(indices, begin, end, weigh_entry);
                    });
}

}  // namespace

void Blend(const Blending& blending, BlendPart part, const int64_t* indices, const std::byte* first,
           const std::byte* second, std::byte* result, const Workers& workers) {
  primitives::VisitFloat(blending.dtype, [&]<typename T>(T) {
    auto* blend = &BlendAs<T, 0>;
    if constexpr (std::is_same_v<T, float>) {
      constexpr std::array kNarrow = {&BlendAs<T, 0>, &BlendAs<T, 1>, &BlendAs<T, 2>,
                                      &BlendAs<T, 3>, &BlendAs<T, 4>};
      if (blending.width < std::ssize(kNarrow)) blend = kNarrow[blending.width];
    }
    blend(blending, part, indices, reinterpret_cast<const T*>(first),
          reinterpret_cast<const T*>(second), reinterpret_cast<T*>(result), workers);
  });
}

}  // namespace flatgrad::kernels
