#include "backends/cpu/kernels/pool.h"

namespace flatgrad::kernels {
namespace {

// A band of this many elements is still in cache when the epilogue gets it.
constexpr int64_t kBandElements = 16 << 10;
// A task reads about this many elements, which takes some 10 us.
constexpr int64_t kTaskElements = 64 << 10;

// Whether the position reached its end, and so went back to 0.
bool Advance(int64_t& position, int64_t by, int64_t end) {
  position = position + by == end ? 0 : position + by;
  return position == 0;
}

// Adds pixels of y to those of their winners that are among `inputs`, where `band` starts.
template <typename T>
void AddToWinners(const T* y, const Winner<T>* winners, int64_t pixels, int64_t channels,
                  Interval inputs, T* band) {
  for (; pixels > 0; --pixels, y += channels, winners += channels) {
    for (int64_t c = 0; c < channels; ++c) {
      const auto pixel = static_cast<uint64_t>(winners[c] - inputs.begin);
      if (pixel < static_cast<uint64_t>(inputs.size())) band[pixel * channels + c] += y[c];
    }
  }
}

}  // namespace

template <typename T>
Pool<T>::Pool(const PoolShape& shape) : shape_(shape) {
  const Window& window = shape.window;
  int64_t covered = std::max<int64_t>(shape.channels, 16);
  for (const WindowAxis& axis : window.axes) covered *= std::min(axis.kernel, axis.input);
  grain_ = DivideRoundingUp(kTaskElements, covered);

  const auto is_flat = [](const WindowAxis& axis) { return axis.input == 1 && axis.output == 1; };
  while (band_axis_ + 1 < Window::kAxes && is_flat(window.axes[band_axis_])) ++band_axis_;
  const WindowAxis& axis = window.axes[band_axis_];
  const int64_t image = window.inputs() * shape.channels;
  // Windows across a boundary are visited from both sides, so a band is longer than a window.
  const int64_t length = std::max(kBandElements / (image / axis.input), 2 * axis.reach());
  band_length_ = EvenLength(axis.input, length, std::min(axis.stride, axis.input));
  bands_ = DivideRoundingUp(axis.input, band_length_);
  if (bands_ == 1) band_images_ = EvenLength(shape.batch, kBandElements / image);
}

template <typename T>
void Pool<T>::Gather(void (*loop)(const PoolRun<T>&), const T* x, T* y, Winner<T>* winners,
                     const Workers& workers) const {
  const Window& window = shape_.window;
  const WindowAxis& depth = window.axes[0];
  const WindowAxis& height = window.axes[1];
  const WindowAxis& width = window.axes[2];
  const int64_t channels = shape_.channels;
  const Interval whole = StepsInside(-width.pad, width.stride, width.output,
                                     std::max<int64_t>(width.input - width.reach() + 1, 0));
  const auto gather = [&](int64_t pixel, int64_t end, std::byte* /*scratch*/) {
    PoolRun<T> run = {.channels = channels, .stride = width.stride};
    run.tap_steps = {std::min(depth.dilation, depth.input) * height.input * width.input,
                     std::min(height.dilation, height.input) * width.input, width.dilation};
    int64_t column = pixel % width.output;
    int64_t row = pixel / width.output % height.output;
    int64_t plane = pixel / width.output / height.output % depth.output;
    run.image = x + pixel / window.outputs() * window.inputs() * channels;
    for (; pixel < end; pixel += run.pixels) {
      const Interval planes = depth.TapsInside(plane);
      const Interval rows = height.TapsInside(row);
      const Interval columns = width.TapsInside(column);
      run.y = y + pixel * channels;
      run.winners = winners != nullptr ? winners + pixel * channels : nullptr;
      const bool is_whole = column >= whole.begin && column < whole.end;
      run.pixels = is_whole ? std::min(whole.end - column, end - pixel) : 1;
      run.taps = {planes.size(), rows.size(), columns.size()};
      if (planes.size() * rows.size() * columns.size() == 0) {
        run.taps = {};
      } else {
        run.first = depth.InputAt(plane, planes.begin) * height.input;
        run.first = (run.first + height.InputAt(row, rows.begin)) * width.input;
        run.first += width.InputAt(column, columns.begin);
      }
      loop(run);
      if (Advance(column, run.pixels, width.output) && Advance(row, 1, height.output) &&
          Advance(plane, 1, depth.output)) {
        run.image += window.inputs() * channels;
      }
    }
  };
  const int64_t pixels = shape_.batch * window.outputs();
  workers.ForRanges(pixels, std::min(grain_, DivideRoundingUp(pixels, workers.threads())), gather);
}

template <typename T>
void Pool<T>::Max(const T* x, T* y, Winner<T>* winners, const Workers& workers) const {
  Gather(loops_.max, x, y, winners, workers);
}

template <typename T>
void Pool<T>::Sum(const T* x, T* y, const Workers& workers) const {
  Gather(loops_.sum, x, y, nullptr, workers);
}

template <typename T>
void Pool<T>::Pick(const T* x, const Winner<T>* winners, T* y, const Workers& workers) const {
  const Window& window = shape_.window;
  const int64_t channels = shape_.channels;
  const auto pick = [&](int64_t begin, int64_t end, std::byte* /*scratch*/) {
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const T* image = x + pixel / window.outputs() * window.inputs() * channels;
      for (int64_t c = 0; c < channels; ++c) {
        const int64_t winner = winners[pixel * channels + c];
        const bool exists = winner >= 0 && winner < window.inputs();
        y[pixel * channels + c] = exists ? image[winner * channels + c] : 0;
      }
    }
  };
  workers.ForRanges(shape_.batch * window.outputs(), grain_, pick);
}

template <typename T>
void Pool<T>::Scatter(T* x, const Workers& workers, const Epilogue* epilogue, AddToBand add) const {
  const Window& window = shape_.window;
  const WindowAxis& axis = window.axes[band_axis_];
  const int64_t input_step = window.inputs() / axis.input;
  const int64_t output_step = window.outputs() / axis.output;
  workers.For(scatter_parts(), [&](int64_t part, std::byte* scratch) {
    const Interval images = Piece(shape_.batch, band_images_, part / bands_);
    const Interval band = Piece(axis.input, band_length_, part % bands_);
    // The windows whose last tap is in the band, or less than a window past it.
    const Interval reaching = StepsInside(axis.reach() - 1 - axis.pad - band.begin, axis.stride,
                                          axis.output, band.size() + axis.reach() - 1);
    const Interval inputs = {band.begin * input_step, band.end * input_step};
    const int64_t first = images.begin * window.inputs() + inputs.begin;
    const int64_t pixels = images.size() * inputs.size();
    std::fill_n(x + first * shape_.channels, pixels * shape_.channels, 0);
    for (int64_t image = images.begin; image < images.end; ++image) {
      add(image, inputs, {reaching.begin * output_step, reaching.end * output_step});
    }
    if (epilogue != nullptr) epilogue->Run(part, {first, pixels, 0, shape_.channels}, scratch);
  });
}

template <typename T>
void Pool<T>::Route(const T* y, const Winner<T>* winners, T* x, const Workers& workers,
                    const Epilogue* epilogue) const {
  Scatter(x, workers, epilogue, [&](int64_t image, Interval inputs, Interval outputs) {
    const int64_t channels = shape_.channels;
    T* band = x + (image * shape_.window.inputs() + inputs.begin) * channels;
    const int64_t first = (image * shape_.window.outputs() + outputs.begin) * channels;
    AddToWinners(y + first, winners + first, outputs.size(), channels, inputs, band);
  });
}

template <typename T>
void Pool<T>::Spread(const T* y, T* x, const Workers& workers, const Epilogue* epilogue) const {
  const Window& window = shape_.window;
  const int64_t channels = shape_.channels;
  Scatter(x, workers, epilogue, [&](int64_t image, Interval inputs, Interval outputs) {
    for (int64_t output = outputs.begin; output < outputs.end; ++output) {
      const T* from = y + (image * window.outputs() + output) * channels;
      ForEachTap(window, output, [&](int64_t /*tap*/, int64_t input) {
        if (input < inputs.begin || input >= inputs.end) return;
        T* to = x + (image * window.inputs() + input) * channels;
        for (int64_t c = 0; c < channels; ++c) to[c] += from[c];
      });
    }
  });
}

template class Pool<float>;
template class Pool<double>;

}  // namespace flatgrad::kernels
