// Pooling for float and double, on dense channels-last images. Nothing is allocated, and the bits
// do not depend on the number of workers. Padding takes no part in a window, and the time spent on
// a window is in proportion to what it covers of the image.
#pragma once

#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/epilogue.h"
#include "backends/cpu/kernels/per_float.h"
#include "backends/cpu/kernels/pieces.h"
#include "backends/cpu/kernels/workers.h"
#include "ops/primitives/window.h"

namespace flatgrad::kernels {

using primitives::StepsInside;
using primitives::Window;
using primitives::WindowAxis;

// x is [batch, inputs..., channels] and y is [batch, outputs..., channels].
struct PoolShape {
  int64_t batch = 1;
  int64_t channels = 1;
  Window window;
};

// For each element of y, the pixel of its image that it came from, or -1 for an empty window.
template <typename T>
using Winner = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// Some adjacent pixels of y, whose windows have the same taps inside the image.
template <typename T>
struct PoolRun {
  const T* image;
  T* y;
  Winner<T>* winners;  // Null if they are not wanted.
  int64_t channels;
  int64_t pixels;
  int64_t first;   // The pixel of the image under the first tap of the first window.
  int64_t stride;  // This and the steps count pixels.
  std::array<int64_t, Window::kAxes> taps;
  std::array<int64_t, Window::kAxes> tap_steps;
};

template <typename T>
struct PoolLoops {
  void (*max)(const PoolRun<T>& run);
  void (*sum)(const PoolRun<T>& run);
};

PerFloat<PoolLoops> FindPoolLoops();

template <typename T>
class Pool {
 public:
  explicit Pool(const PoolShape& shape);

  // The first maximum wins, or the last NaN. An empty window gives -inf. `winners` may be null.
  void Max(const T* x, T* y, Winner<T>* winners, const Workers& workers) const;
  void Sum(const T* x, T* y, const Workers& workers) const;
  // y = x at the winners.
  void Pick(const T* x, const Winner<T>* winners, T* y, const Workers& workers) const;
  bool gathers_in_parts() const { return shape_.batch * shape_.window.outputs() > grain_; }

  // The transposes of Pick and of Sum. The epilogue, if any, sees x as [pixels, channels].
  void Route(const T* y, const Winner<T>* winners, T* x, const Workers& workers,
             const Epilogue* epilogue) const;
  void Spread(const T* y, T* x, const Workers& workers, const Epilogue* epilogue) const;
  int64_t scatter_parts() const { return DivideRoundingUp(shape_.batch, band_images_) * bands_; }

 private:
  // Calls add(image, inputs, outputs) with each zeroed band of x and the outputs that may reach it.
  using AddToBand = absl::FunctionRef<void(int64_t image, Interval inputs, Interval outputs)>;
  void Scatter(T* x, const Workers& workers, const Epilogue* epilogue, AddToBand add) const;
  void Gather(void (*loop)(const PoolRun<T>&), const T* x, T* y, Winner<T>* winners,
              const Workers& workers) const;

  PoolLoops<T> loops_ = FindPoolLoops();
  PoolShape shape_;
  int64_t grain_;      // Pixels of y in a task.
  int band_axis_ = 0;  // The first one along which there is more than one pixel.
  int64_t band_length_ = 1;
  int64_t bands_ = 1;        // In an image.
  int64_t band_images_ = 1;  // Small images go several to a task.
};

extern template class Pool<float>;
extern template class Pool<double>;

}  // namespace flatgrad::kernels
