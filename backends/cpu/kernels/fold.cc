#include "backends/cpu/kernels/fold.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/fold.cc"
#include "hwy/foreach_target.h"  // Must precede the headers below.
//
#include "backends/cpu/kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void AddRow(const T* from, int64_t count, T* to, int64_t step) {
  const hn::ScalableTag<T> d;
  if (step != 1) {
    for (int64_t i = 0; i < count; ++i) to[i * step] += from[i];
    return;
  }
  int64_t at = 0;
  for (; at + kLanesOf<T> <= count; at += kLanesOf<T>) {
    hn::StoreU(hn::Add(hn::LoadU(d, to + at), hn::LoadU(d, from + at)), d, to + at);
  }
  if (const int64_t left = count - at; left > 0) {
    StorePartial(hn::Add(LoadPartial(d, to + at, left), LoadPartial(d, from + at, left)), d,
                 to + at, left);
  }
}

template <typename T>
void FoldImage(const primitives::Window& window, const std::byte* taps, std::byte* pixels) {
  const auto& [depth, height, width] = window.axes;
  const T* x = reinterpret_cast<const T*>(taps);
  T* const y = reinterpret_cast<T*>(pixels);
  const auto inside = [](const primitives::WindowAxis& axis, int64_t tap) {
    return primitives::StepsInside(axis.InputAt(0, tap), axis.stride, axis.output, axis.input);
  };
  std::fill_n(y, window.inputs(), T{0});
  for (int64_t tap = 0; tap < window.taps(); ++tap, x += window.outputs()) {
    const int64_t i = tap / width.kernel / height.kernel;
    const int64_t j = tap / width.kernel % height.kernel;
    const int64_t k = tap % width.kernel;
    const primitives::Interval planes = inside(depth, i);
    const primitives::Interval rows = inside(height, j);
    const primitives::Interval columns = inside(width, k);
    for (int64_t plane = planes.begin; plane < planes.end && columns.size() > 0; ++plane) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        const int64_t line = depth.InputAt(plane, i) * height.input + height.InputAt(row, j);
        AddRow(x + (plane * height.output + row) * width.output + columns.begin, columns.size(),
               y + line * width.input + width.InputAt(columns.begin, k), width.stride);
      }
    }
  }
}

auto* FindFold(DType dtype) {
  return dtype == kFloat32   ? &FoldImage<float>
         : dtype == kFloat64 ? &FoldImage<double>
                             : &FoldImage<uint64_t>;
}

}  // namespace
}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace flatgrad::kernels {

HWY_EXPORT(FindFold);

void Fold(const primitives::Window& window, const TensorType& type, const std::byte* x,
          std::byte* y, const Workers& workers) {
  constexpr int64_t kPartElements = int64_t{1} << 14;  // Some microseconds.
  const auto fold = HWY_DYNAMIC_DISPATCH(FindFold)(type.dtype);
  const int64_t each = window.taps() * window.outputs();
  const int64_t bytes = SizeOf(type.dtype);
  workers.ForRanges(type.shape[0], DivideRoundingUp(kPartElements, each + window.inputs()),
                    [&](int64_t begin, int64_t end, std::byte*) {
                      for (int64_t image = begin; image < end; ++image) {
                        fold(window, x + image * each * bytes, y + image * window.inputs() * bytes);
                      }
                    });
}

}  // namespace flatgrad::kernels
#endif
