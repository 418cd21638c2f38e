// Cuts a convolution into blocks of pixels, and copies what a block reads, with its zero padding,
// into a patch. There every tap of every pixel is at the sum of two offsets that are known
// beforehand, so the inner loops have no borders, strides or dilations. A patch is about as large
// as the input under it, and never larger than the unfolded windows of its block.
//
// An input gradient is the same walk over dy. With a stride s, the pixels q * s + p of dx have the
// same taps for every position q, so each phase p is a convolution with a stride of 1 and its own
// share of the taps, and no zero is multiplied between the elements of dy.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/cpu/kernels/conv.h"
#include "backends/cpu/kernels/copy.h"

namespace flatgrad::kernels {

class Patches {
 public:
  static constexpr int kAxes = Window::kAxes + 1;  // The batch comes first.
  using Index = std::array<int64_t, kAxes>;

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

  Index Origin(int64_t block) const;  // A block's first position.
  int64_t FirstTarget(const Index& origin) const;
  // How many of the phase's pixels, from its first, exist in this block.
  int64_t PixelCount(const Index& origin, const Phase& phase) const;
  // Visits the runs of adjacent pixels of the result that a block covers.
  void ForEachRun(const Index& origin, absl::FunctionRef<void(Interval pixels)> visit) const;

  // `source` points at the first wanted channel of images whose pixels are `pixel_step` apart.
  void Fill(const Index& origin, const void* source, int64_t pixel_step, int64_t channels,
            void* patch) const;
  // If some pixels of the result have no taps, zeroes the block there, given in the same way.
  void ClearGaps(const Index& origin, void* result, int64_t pixel_step, int64_t channels) const;

 private:
  // Tap k of position q reads the source at q * step + offsets[k], and adds to the result at
  // q * period + remainders[k].
  struct Axis {
    int64_t source = 1;
    int64_t result = 1;
    int64_t step = 1;
    int64_t period = 1;
    std::vector<int64_t> offsets;
    std::vector<int64_t> remainders;
    int64_t lowest = 0;  // Of the offsets.

    int64_t block = 1;      // Positions.
    bool unfolded = false;  // The patch holds [tap][position], and not a stretch of the source.
    int64_t extent = 1;
    int64_t pitch = 1;  // In elements.

    int64_t positions() const { return DivideRoundingUp(result, period); }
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

  static Axis AxisOf(const WindowAxis& window, bool backward);
  void Cut(int64_t pixels, int64_t pixel_pitch);
  void ListTaps();
  void ListPixels(Phase& phase) const;
  void FillLines(int64_t origin, Lines lines, int64_t pixel_step, int64_t channels) const;

  int element_bytes_;
  CopyLoop copy_;
  std::array<Axis, kAxes> axes_;
  int cut_ = 0;  // A block has one position of the axes before this, and all of those after.
  int64_t blocks_ = 1;
  std::vector<Phase> phases_;
  bool leaves_gaps_ = false;
};

}  // namespace flatgrad::kernels
