// How the depthwise kernels walk over their images, line by line (depthwise_loops.h). A row of
// their grid is a line, or a stretch of a long one, and a column is a slice of the channels.
#pragma once

#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_walk.h"
#include "backends/cpu/kernels/depthwise_loops.h"

namespace flatgrad::kernels {

template <typename T>
class DepthwiseWalk {
 public:
  static constexpr int64_t kLongestRow = 256;  // Positions.

  // A phase's taps, in rows that its loops take.
  struct Phase {
    DepthwiseLoops<T> loops;
    std::vector<Walk::Tap> rows;  // The leftmost of each.
    int64_t tap_step = 0;         // From one tap's number to that of the next on its right.
  };

  // With `ring_pixels`, the source holds each pixel at its number modulo that, in whole lines.
  DepthwiseWalk(const ConvShape& shape, ConvPass pass, int64_t ring_pixels = 0)
      : walk_(shape, pass),
        channels_(shape.groups),
        taps_(shape.window.taps()),
        slices_{channels_, FindGemmBlocks<T>().lanes, DivideRoundingUp(channels_, kSliceChannels)},
        row_positions_(walk_.width().positions <= kLongestRow ? walk_.width().positions : 64),
        ring_pixels_(ring_pixels),
        streams_(Streams(shape, sizeof(T))) {
    for (const Walk::Phase& phase : walk_.phases()) phases_.push_back(InRows(phase.taps));
  }

  const Walk& walk() const { return walk_; }
  int64_t channels() const { return channels_; }
  int64_t taps() const { return taps_; }
  int64_t rows() const { return DivideRoundingUp(walk_.positions(), row_positions_); }
  int64_t weight_step() const { return OddLines<T>(channels_); }  // From one tap to the next.
  int64_t slices() const { return slices_.parts; }
  int64_t row_elements() const {
    return row_positions_ * (walk_.pixels() / walk_.positions()) * (channels_ / slices());
  }
  int64_t scratch_bytes() const { return RoundUp(taps_ * sizeof(TapRow), kAlignmentBytes); }

  Interval PositionsOf(Interval rows) const {
    return {rows.begin * row_positions_, std::min(walk_.positions(), rows.end * row_positions_)};
  }
  Interval ChannelsOf(Interval slices) const {
    return {slices_.Begin(slices.begin), slices_.Begin(slices.end)};
  }

  int64_t block_rows() const { return DivideRoundingUp(kBlockElements, row_elements()); }
  bool streams() const { return streams_; }

  // Adds one slice's share of the pixels that the positions after these bring in, from the source
  // and from `images` of the result's shape. Whole pixels stream better than slices of them.
  void FetchNext(const T* source, const T* images, Interval positions, int64_t slice,
                 Fetching& fetching) const {
    const int64_t end = std::min(walk_.positions(), positions.end + positions.size());
    const auto add = [&](const T* pixels, Interval range) {
      const Interval share = Cut{range.size(), 1, slices()}.Part(slice);
      fetching.Add(FootprintOf(pixels + range.begin * channels_, channels_, channels_), share);
    };
    add(images, {walk_.PixelsBefore(positions.end), walk_.PixelsBefore(end)});
    add(source, {walk_.SourcesBefore(positions.end), walk_.SourcesBefore(end)});
  }

  // Calls visit(loops, line, the offset of its first pixel) for each phase of each line.
  template <typename Visit>
  void ForEachLine(const T* source, Interval positions, Interval slice, std::byte* scratch,
                   Fetching* fetching, const Visit& visit) const {
    if (fetching != nullptr) {
      const int64_t strips = DivideRoundingUp(row_positions_, kStrip) *
                             DivideRoundingUp(positions.size(), row_positions_);
      fetching->SpreadOver(
          strips * std::ssize(phases_) * DivideRoundingUp(slice.size(), slices_.unit),
          kMostStripLines);
    }
    auto* rows = reinterpret_cast<TapRow*>(scratch);
    const Walk::Axis& width = walk_.width();
    walk_.ForEachLine(positions, [&](const Walk::Line& line) {
      for (size_t index = 0; index < phases_.size(); ++index) {
        const Phase& phase = phases_[index];
        const Walk::Pixels targets = walk_.TargetsOf(line, walk_.phases()[index]);
        const int64_t pixels = targets.inside.end;
        if (pixels == 0) continue;
        const int64_t step = phase.loops.taps > 1 ? 1 : width.step;
        const int64_t columns = (pixels - 1) * phase.loops.stride + phase.loops.taps;
        int64_t count = 0;
        for (const Walk::Tap& tap : phase.rows) {
          const auto [first, inside] = walk_.SourcesOf(line, tap, step, columns);
          if (inside.size() == 0) continue;
          const int64_t laps = ring_pixels_ > 0 ? (first + inside.begin * step) / ring_pixels_ : 0;
          rows[count++] = {(first - laps * ring_pixels_) * channels_, inside,
                           tap.number * weight_step()};
        }
        visit(phase.loops,
              DepthwiseLine<T>{.source = source + slice.begin,
                               .column_step = step * channels_,
                               .rows = rows,
                               .row_count = count,
                               .tap_step = phase.tap_step * weight_step(),
                               .pixels = pixels,
                               .pixel_step = width.period * channels_,
                               .channels = slice.size(),
                               .fetching = fetching},
              targets.first * channels_ + slice.begin);
      }
    });
  }

 private:
  // Long enough to stream from memory, and short enough for a window's lines to stay near the core.
  static constexpr int64_t kSliceChannels = 128;
  // A block's results are still in the L1 cache when the epilogue gets them.
  static constexpr int64_t kBlockElements = 6 << 10;
  static constexpr int64_t kMostStripLines = 48;  // To fetch. A strip with a stride of 2 uses 40.

  // The taps of an input gradient run from right to left.
  Phase InRows(const std::vector<Walk::Tap>& taps) const {
    const auto offset = [&](int64_t tap) { return walk_.width().offsets[taps[tap].index.back()]; };
    int64_t length = 1;
    while (length < std::ssize(taps) && offset(length) != offset(0)) ++length;
    const int64_t direction = length > 1 ? offset(1) - offset(0) : 0;
    Phase phase = {FindDepthwiseLoops<T>(std::abs(direction) == 1 ? length : 1, walk_.width().step,
                                         channels_)};
    if (phase.loops.taps > 1) phase.tap_step = direction * (taps[1].number - taps[0].number);
    for (int64_t tap = direction < 0 ? phase.loops.taps - 1 : 0; tap < std::ssize(taps);
         tap += phase.loops.taps) {
      phase.rows.push_back(taps[tap]);
    }
    return phase;
  }

  Walk walk_;
  int64_t channels_;
  int64_t taps_;
  Cut slices_;
  int64_t row_positions_;
  int64_t ring_pixels_;
  bool streams_;
  std::vector<Phase> phases_;
};

}  // namespace flatgrad::kernels
