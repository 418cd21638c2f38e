#include "backends/cuda/code/windows.h"

#include "absl/strings/substitute.h"

namespace flatgrad::cuda {

Ints ChannelsFirst(size_t rank) {
  Ints order = Iota(static_cast<int64_t>(rank));
  std::rotate(order.begin() + 1, order.end() - 1, order.end());
  return order;
}

bool LiesChannelsFirst(const ops::Layout& images) {
  const Ints order = ChannelsFirst(images.shape.size());
  const ops::Layout moved = {{images.dtype, Permuted(images.shape, order)},
                             Permuted(images.strides, order)};
  return moved.IsDense() && !images.IsDense();
}

std::string WindowParameters(size_t rank, bool channels_first) {
  return absl::Substitute("<$0, $1>", std::max<size_t>(rank, 1), channels_first);
}

std::string WindowText(PieceWriter& writer, const primitives::Window& window, size_t rank) {
  writer.Needs(KernelFile::kTiles);
  writer.Needs(KernelFile::kWindows);
  std::string text = "{{";
  for (const primitives::WindowAxis& axis : AxesInUse(window, std::max<size_t>(rank, 1))) {
    absl::SubstituteAndAppend(&text, "{$0, $1, $2, $3, $4, $5}, ", writer.By(axis.input),
                              writer.By(axis.output), writer.By(axis.kernel),
                              writer.By(axis.stride), writer.By(axis.dilation),
                              writer.Size(axis.pad));
  }
  return text + "}}";
}

std::string ImagesText(PieceWriter& writer, int64_t channels, int64_t pixels) {
  return absl::Substitute("{$0, $1}", writer.By(channels), writer.By(pixels));
}

bool IsNarrow(const primitives::Window& window) {
  constexpr double kMost = 1 << 29;
  double taps = 1;
  for (const primitives::WindowAxis& axis : window.axes) {
    taps *= static_cast<double>(axis.kernel);
    const double reach = static_cast<double>(axis.kernel) * static_cast<double>(axis.dilation) +
                         static_cast<double>(axis.output) * static_cast<double>(axis.stride);
    if (axis.input == 0 || std::max({taps, reach, std::abs(static_cast<double>(axis.pad))}) > kMost)
      return false;
  }
  return true;
}

}  // namespace flatgrad::cuda
