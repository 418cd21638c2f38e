// The transforms of Winograd's F(4x4, 3x3), with lanes along the channels.
//
// A 4x4 tile of a 3x3 convolution is a product of polynomials, which takes 36 multiplications at 36
// points in place of 144. The values at one point form a plane, and the sum over channels is one
// matrix product for each plane. The points are 0, +-2/3, +-3/2 and infinity, which round less
// than the textbook's 0, +-1, +-2, since no power of them is large.
//
// A tile's pixels share their sums. So rounding errors are relative to the tile's largest terms,
// and an infinity or a NaN spoils all of it. The loops tell where that would show.
#pragma once

#include <bitset>
#include <cstdint>

#include "backends/cpu/kernels/per_float.h"
#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

inline constexpr int kWinogradTile = 4;
inline constexpr int kWinogradPixels = kWinogradTile * kWinogradTile;
inline constexpr int kWinogradPlanes = 36;
inline constexpr int kWinogradChannels = 128;  // The most that one transform takes.

// Tiles count row-major through the images. The first pixel of tile (i, j) is at row
// 4 i - top, column 4 j - left. Pixels outside an image read as zeros, and are not written.
struct TiledImages {
  int64_t height;
  int64_t width;
  int64_t pixel_step;
  int64_t top;
  int64_t left;
  int64_t tile_rows;  // In one image.
  int64_t tile_columns;
};

using TilePixels = std::bitset<kWinogradPixels>;  // Row-major.

// Channel c of row r in plane p is data[p * plane_step + r * row_step + c]. Rows have room for
// whole vectors.
template <typename T>
struct Planes {
  T* data;
  int64_t plane_step;
  int64_t row_step;

  T* plane(int64_t index) const { return data + index * plane_step; }
  Planes From(int64_t row) const { return {data + row * row_step, plane_step, row_step}; }
};

template <typename T>
struct WinogradLoops {
  // Each tile is a row of the planes. `pixels` points at the first of the channels.
  using FromImages = void (*)(const TiledImages& images, const T* pixels, Interval tiles,
                              int64_t channels, const Planes<T>& planes);
  FromImages from_inputs;    // 6x6 pixels.
  FromImages from_upstream;  // 4x4 pixels.
  // Also gives each tile's pixels that are in doubt: those with a channel that rounding alone could
  // explain, and all of them if the tile's terms dwarf some pixel or are not finite.
  void (*to_outputs)(const TiledImages& images, T* pixels, Interval tiles, int64_t channels,
                     const Planes<T>& planes, TilePixels* doubtful);

  // Sets the flag of each tile that is uneven: one of its pixels dwarfs another, which may be all
  // zeros, or is so large that a product could overflow. Takes all the channels.
  using FlagUneven = void (*)(const TiledImages& images, const T* pixels, Interval tiles,
                              bool* flags);
  FlagUneven flag_inputs;
  FlagUneven flag_upstream;

  // Weights are [rows][9 taps][planes.row_step], and are turned half a circle if `flipped`.
  void (*from_weights)(const T* weights, int64_t rows, bool flipped, const Planes<T>& planes);
  // A sum that rounding alone could explain becomes 0, as it is where x and dy never meet.
  void (*to_weights)(T* weights, int64_t rows, const Planes<T>& planes);
};

// For the best instruction set of this CPU.
PerFloat<WinogradLoops> FindWinogradLoops();

}  // namespace flatgrad::kernels
