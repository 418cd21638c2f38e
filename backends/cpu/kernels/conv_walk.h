// Which pixels of its source each pixel of a convolution's result reads.
//
// An input gradient is the same walk as the forward pass, over dy. With a stride s, the pixels
// q * s + p of dx have the same taps for every position q, so each phase p is a convolution with a
// stride of 1 and its own share of the taps, and no zero is multiplied between the elements of dy.
// The forward pass has one phase, and its positions are its pixels.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backends/cpu/kernels/conv.h"

namespace flatgrad::kernels {

class Walk {
 public:
  static constexpr int kAxes = Window::kAxes + 1;  // The batch comes first.
  using Index = std::array<int64_t, kAxes>;

  // Tap k of position q reads the source at q * step + offsets[k], and adds to the result at
  // q * period + the remainder of its phase.
  struct Axis {
    int64_t source = 1;
    int64_t result = 1;
    int64_t step = 1;
    int64_t period = 1;
    int64_t positions = 1;
    std::vector<int64_t> offsets;
  };

  struct Tap {
    int64_t number;  // In the weights.
    Index index;     // Along each axis.
  };

  struct Phase {
    Index remainder;
    std::vector<Tap> taps;  // In order.
  };

  // Adjacent positions along the last axis.
  struct Line {
    Index first;
    int64_t count;
  };

  // Pixel `first + i * step` for each i in `inside`, which is empty if there is none.
  struct Pixels {
    int64_t first = 0;
    Interval inside;
  };

  // For the weight gradient, the walk is that of the forward pass.
  Walk(const ConvShape& shape, ConvPass pass);

  const std::array<Axis, kAxes>& axes() const { return axes_; }
  const Axis& width() const { return axes_.back(); }
  const std::vector<Phase>& phases() const { return phases_; }
  int64_t positions() const { return positions_; }
  int64_t pixels() const;                            // Of the result.
  bool leaves_gaps() const { return leaves_gaps_; }  // Some pixels of the result have no taps.
  bool IsPointwise() const;  // Each pixel of the result reads just the one in its own place.

  // Positions count row-major through the images.
  void ForEachLine(Interval positions, absl::FunctionRef<void(const Line&)> visit) const;
  // Visits the runs of adjacent pixels of the result that some positions cover.
  void ForEachRun(Interval positions, absl::FunctionRef<void(Interval pixels)> visit) const;

  // About how many pixels of the result the positions before this one cover, and how many of the
  // source they have read up to. For fetching them, with both within their images.
  int64_t PixelsBefore(int64_t position) const;
  int64_t SourcesBefore(int64_t position) const;

  // A phase's pixels in a line. Their step is the period, and they start with the line.
  Pixels TargetsOf(const Line& line, const Phase& phase) const {
    int64_t first = 0;
    for (int i = 0; i < kAxes; ++i) {
      const int64_t at = line.first[i] * axes_[i].period + phase.remainder[i];
      if (at >= axes_[i].result) return {};
      first = first * axes_[i].result + at;
    }
    const int64_t last = (line.first.back() + line.count - 1) * width().period;
    return {first, {0, line.count - (last + phase.remainder.back() >= width().result ? 1 : 0)}};
  }

  // Those of `count` pixels that exist, from the one that a tap reads for a line's first position.
  Pixels SourcesOf(const Line& line, const Tap& tap, int64_t step, int64_t count) const {
    int64_t first = 0;
    int64_t at = 0;
    for (int i = 0; i < kAxes; ++i) {
      at = line.first[i] * axes_[i].step + axes_[i].offsets[tap.index[i]];
      if (i + 1 < kAxes && (at < 0 || at >= axes_[i].source)) return {};
      first = first * axes_[i].source + at;
    }
    return {first, StepsInside(at, step, count, width().source)};
  }

 private:
  Index IndexOf(int64_t position) const;

  std::array<Axis, kAxes> axes_;
  std::vector<Phase> phases_;
  int64_t positions_ = 1;
  bool leaves_gaps_ = false;
};

}  // namespace flatgrad::kernels
