// Cuts a convolution into blocks of pixels, and copies what a block reads, with its zero padding,
// into a patch. There every tap of every pixel is at the sum of two offsets that are known
// beforehand, so the inner loops have no borders, strides or dilations. A patch is about as large
// as the input under it, and never larger than the unfolded windows of its block.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/kernels/conv_walk.h"
#include "backends/cpu/kernels/copy.h"

namespace flatgrad::kernels {

class Patches {
 public:
  static constexpr int kAxes = Walk::kAxes;
  using Index = Walk::Index;

  struct Options {
    int element_bytes;
    int64_t channels;     // The most that a patch holds.
    int64_t pixels;       // A block has at most this many positions,
    int64_t patch_bytes;  // and fewer, within reason, if its patch would be larger than this.
  };

  struct Phase {
    Index remainder;
    std::vector<int64_t> taps;           // Their indices in the weights, in order.
    std::vector<int64_t> tap_offsets;    // In a patch, in elements.
    std::vector<int64_t> pixel_offsets;  // The same, for the pixels of a whole block.
    std::vector<int64_t> targets;        // Where those lie in the result, in pixels from the first.
    int64_t pixels_per_position = 0;     // Along the axis that is cut.
  };

  // For the weight gradient, the walk is that of the forward pass.
  Patches(const ConvShape& shape, ConvPass pass, const Options& options);

  int64_t blocks() const { return blocks_; }
  int64_t patch_elements() const { return axes_[0].extent * axes_[0].pitch; }
  int64_t pixel_pitch() const { return axes_.back().pitch; }
  const std::vector<Phase>& phases() const { return phases_; }
  const Walk& walk() const { return walk_; }

  Index Origin(int64_t block) const;  // A block's first position.
  int64_t FirstTarget(const Index& origin) const;
  // How many of the phase's pixels, from its first, exist in this block.
  int64_t PixelCount(const Index& origin, const Phase& phase) const;
  // The positions of some blocks, as the walk counts them.
  Interval PositionsOf(Interval blocks) const;

  // `source` points at the first wanted channel of images whose pixels are `pixel_step` apart.
  void Fill(const Index& origin, const void* source, int64_t pixel_step, int64_t channels,
            void* patch) const;

 private:
  struct Axis : Walk::Axis {
    int64_t lowest = 0;  // Of the offsets.

    int64_t block = 1;      // Positions.
    bool unfolded = false;  // The patch holds [tap][position], and not a stretch of the source.
    int64_t extent = 1;
    int64_t pitch = 1;  // In elements.

    int64_t PositionsOf(int64_t remainder) const;
    int64_t SourceAt(int64_t origin, int64_t slot) const;
    // The slots of a patch come in runs that step evenly through the source.
    int64_t run_length() const { return unfolded ? block : extent; }
    int64_t run_step() const { return unfolded ? step : 1; }
  };

  // Lines of the source, `from_step` bytes apart, that go to adjacent lines of a patch.
  struct Lines {
    const std::byte* from;
    int64_t from_step;
    std::byte* to;
    int64_t count;
  };

  void Cut(int64_t pixels, int64_t pixel_pitch);
  void ListTaps(const std::vector<Walk::Tap>& taps, Phase& phase) const;
  void ListPixels(Phase& phase) const;
  void FillLines(int64_t origin, Lines lines, int64_t pixel_step, int64_t channels) const;

  Walk walk_;
  int element_bytes_;
  CopyLoop copy_;
  std::array<Axis, kAxes> axes_;
  int cut_ = 0;  // A block has one position of the axes before this, and all of those after.
  int64_t blocks_ = 1;
  std::vector<Phase> phases_;
};

}  // namespace flatgrad::kernels
