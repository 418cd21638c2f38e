#include "backends/cpu/kernels/winograd_direct.h"

#include <algorithm>

namespace flatgrad::kernels {
namespace {

constexpr int kSide = kWinogradTile + 2;  // Of a patch, which is [row][column][piece].
constexpr int kTaps = 9;

// The first element of pixel (i, j) of a tile, or -1 if that lies outside its image.
int64_t OffsetOf(const TiledImages& images, int64_t tile, int i, int j) {
  const int64_t image = tile / images.tile_columns / images.tile_rows;
  const int64_t row =
      tile / images.tile_columns % images.tile_rows * kWinogradTile - images.top + i;
  const int64_t column = tile % images.tile_columns * kWinogradTile - images.left + j;
  if (row < 0 || row >= images.height || column < 0 || column >= images.width) return -1;
  return ((image * images.height + row) * images.width + column) * images.pixel_step;
}

}  // namespace

template <typename T>
DirectTiles<T>::DirectTiles(const TiledImages& source, const TiledImages& result, int64_t piece,
                            int64_t width, bool flipped)
    : source_(source), result_(result), piece_(piece), width_(width) {
  for (int64_t row = 0; row < piece * kTaps; ++row) {
    const int64_t tap = flipped ? kTaps - 1 - row % kTaps : row % kTaps;
    in_window_.push_back((tap / 3 * kSide + tap % 3) * piece + row / kTaps);
    in_taps_.push_back(row * width);
  }
}

template <typename T>
int64_t DirectTiles<T>::room_elements() const {
  return piece_ * kSide * kSide + width_ * kWinogradPixels;
}

template <typename T>
int64_t DirectTiles<T>::WindowAt(int pixel) const {
  return (pixel / kWinogradTile * kSide + pixel % kWinogradTile) * piece_;
}

template <typename T>
void DirectTiles<T>::FillPatch(int64_t tile, Channels<const T> x, T* patch) const {
  for (int pixel = 0; pixel < kSide * kSide; ++pixel, patch += piece_) {
    const int64_t offset = OffsetOf(source_, tile, pixel / kSide, pixel % kSide);
    if (offset < 0) {
      std::fill_n(patch, x.count, 0);
    } else {
      std::copy_n(x.pixels + offset, x.count, patch);
    }
  }
}

template <typename T>
void DirectTiles<T>::Convolve(int64_t tile, TilePixels wanted, Channels<const T> x,
                              const T* weights, Channels<T> y, bool accumulate, T* room) const {
  int64_t windows[kWinogradPixels];
  int64_t targets[kWinogradPixels];
  int64_t count = 0;
  for (int pixel = 0; pixel < kWinogradPixels; ++pixel) {
    if (!wanted[pixel]) continue;
    windows[count] = WindowAt(pixel);
    targets[count++] = OffsetOf(result_, tile, pixel / kWinogradTile, pixel % kWinogradTile);
  }
  FillPatch(tile, x, room);
  loops_.multiply({.a = room,
                   .a_rows = windows,
                   .a_depths = in_window_.data(),
                   .b = weights,
                   .c = y.pixels,
                   .c_rows = targets,
                   .rows = count,
                   .columns = y.count,
                   .depth = x.count * kTaps,
                   .accumulate = accumulate});
}

template <typename T>
void DirectTiles<T>::Correlate(int64_t tile, Channels<const T> x, Channels<const T> dy, T* taps,
                               T* room) const {
  T* upstream = room + piece_ * kSide * kSide;
  int64_t windows[kWinogradPixels];
  int64_t count = 0;
  for (int pixel = 0; pixel < kWinogradPixels; ++pixel) {
    const int64_t offset = OffsetOf(result_, tile, pixel / kWinogradTile, pixel % kWinogradTile);
    if (offset < 0) continue;
    T* row = upstream + count * width_;
    std::fill(std::copy_n(dy.pixels + offset, dy.count, row), row + width_, 0);
    windows[count++] = WindowAt(pixel);
  }
  FillPatch(tile, x, room);
  loops_.multiply({.a = room,
                   .a_rows = in_window_.data(),
                   .a_depths = windows,
                   .b = upstream,
                   .c = taps,
                   .c_rows = in_taps_.data(),
                   .rows = x.count * kTaps,
                   .columns = width_,
                   .depth = count,
                   .accumulate = true});
}

template class DirectTiles<float>;
template class DirectTiles<double>;

}  // namespace flatgrad::kernels
