// The direct method for the tiles that Winograd's cannot be trusted with (winograd_loops.h), one
// piece of the channels at a time. Nothing is allocated once it is made.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/indexed_product.h"
#include "backends/cpu/kernels/winograd_loops.h"

namespace flatgrad::kernels {

template <typename T>
class DirectTiles {
 public:
  // Windows read `source`, and `result` has a pixel for each. A call takes up to `piece` of the
  // source's channels and `width` of the result's, which is whole vectors.
  DirectTiles(const TiledImages& source, const TiledImages& result, int64_t piece, int64_t width,
              bool flipped);

  int64_t room_elements() const;

  // Some channels of images. The pointer is at the first of them.
  template <typename Element>
  struct Channels {
    Element* pixels;
    int64_t count;
  };

  // Writes the `wanted` pixels of a tile of y, or adds to them. The weights are
  // [channel][tap][column], with the columns in whole vectors.
  void Convolve(int64_t tile, TilePixels wanted, Channels<const T> x, const T* weights,
                Channels<T> y, bool accumulate, T* room) const;
  // Adds a tile's share to `taps`, which is [channel][tap][width].
  void Correlate(int64_t tile, Channels<const T> x, Channels<const T> dy, T* taps, T* room) const;

 private:
  void FillPatch(int64_t tile, Channels<const T> x, T* patch) const;
  int64_t WindowAt(int pixel) const;

  IndexedLoops<T> loops_ = FindIndexedLoops();
  TiledImages source_;
  TiledImages result_;
  int64_t piece_;
  int64_t width_;
  std::vector<int64_t> in_window_;  // For each channel and tap, its offset in a patch,
  std::vector<int64_t> in_taps_;    // and that of its row among the weights.
};

extern template class DirectTiles<float>;
extern template class DirectTiles<double>;

}  // namespace flatgrad::kernels
