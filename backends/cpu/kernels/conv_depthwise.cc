// Depthwise convolution, line by line (depthwise_loops.h). Lanes run across the groups, each of
// which is one channel. Weights are taken as [tap][channel].
#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_walk.h"
#include "backends/cpu/kernels/depthwise_loops.h"
#include "backends/cpu/kernels/gemm_block.h"

namespace flatgrad::kernels {
namespace {

// Long enough to stream from memory, and short enough for a window's lines to stay near the core.
constexpr int64_t kSliceChannels = 128;
// A block's results are still in the L1 cache when the epilogue gets them.
constexpr int64_t kBlockElements = 6 << 10;
constexpr int64_t kMostStripLines = 48;  // To fetch. A strip with a stride of 2 uses 40.

// How both kernels walk over the images. A row of their grid is a line, or a stretch of a long one,
// and a column is a slice of the channels.
template <typename T>
class DepthwiseWalk {
 public:
  // A phase's taps, in rows that its loops take.
  struct Phase {
    DepthwiseLoops<T> loops;
    std::vector<Walk::Tap> rows;  // The leftmost of each.
    int64_t tap_step = 0;         // From one tap's number to that of the next on its right.
  };

  DepthwiseWalk(const ConvShape& shape, ConvPass pass)
      : walk_(shape, pass),
        channels_(shape.groups),
        taps_(shape.window.taps()),
        slices_{channels_, FindGemmBlocks<T>().lanes, DivideRoundingUp(channels_, kSliceChannels)},
        row_positions_(walk_.width().positions <= 256 ? walk_.width().positions : 64),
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
                   Fetching& fetching, const Visit& visit) const {
    const int64_t strips = DivideRoundingUp(row_positions_, kStrip) *
                           DivideRoundingUp(positions.size(), row_positions_);
    fetching.SpreadOver(strips * std::ssize(phases_) * DivideRoundingUp(slice.size(), slices_.unit),
                        kMostStripLines);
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
          if (inside.size() > 0)
            rows[count++] = {first * channels_, inside, tap.number * weight_step()};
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
                               .fetching = streams() ? &fetching : nullptr},
              targets.first * channels_ + slice.begin);
      }
    });
  }

 private:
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
  bool streams_;
  std::vector<Phase> phases_;
};

template <typename T>
class DepthwiseConv final : public Conv<T> {
 public:
  DepthwiseConv(const ConvShape& shape, ConvPass pass)
      : lines_(shape, pass),
        grid_({.rows = lines_.rows(),
               .columns = lines_.slices(),
               .block_rows = lines_.block_rows(),
               .pixels = lines_.walk().pixels() / 2,  // They cost little beside their sums.
               .row_cost = 0.2}) {
    this->needs_ = grid_.needs();
    this->needs_.thread_scratch_bytes = lines_.scratch_bytes();
  }

  Packing packing() const override {
    return {.elements = lines_.taps() * lines_.weight_step(), .always = true};
  }
  void Pack(const T* weights, T* packed, const Workers& /*workers*/) const override {
    ClearBlock(packed, lines_.weight_step(), {0, lines_.taps()},
               {lines_.channels(), lines_.weight_step()});
    CopyMatrix<T>(copy_, packed, {lines_.weight_step(), 1}, {weights, {1, lines_.taps()}},
                  lines_.taps(), lines_.channels());
  }

  void Run(const ConvCall<T>& call) const override {
    grid_.Run(call.workers, call.epilogue, [&](const Grid::Rectangle& block, std::byte* scratch) {
      for (int64_t slice = block.columns.begin; slice < block.columns.end; ++slice) {
        RunSlice(call, {block.rows, {slice, slice + 1}}, scratch);
      }
    });
  }

 private:
  void RunSlice(const ConvCall<T>& call, const Grid::Rectangle& block, std::byte* scratch) const {
    const Walk& walk = lines_.walk();
    const Interval positions = lines_.PositionsOf(block.rows);
    const Interval slice = lines_.ChannelsOf(block.columns);
    if (walk.leaves_gaps()) {
      walk.ForEachRun(positions, [&](Interval pixels) {
        ClearBlock(call.result, lines_.channels(), pixels, slice);
      });
    }
    Fetching fetching;
    if (lines_.streams()) {
      lines_.FetchNext(call.first, call.result, positions, block.columns.begin, fetching);
      const Interval pixels = {walk.PixelsBefore(positions.begin),
                               walk.PixelsBefore(positions.end)};
      if (call.epilogue != nullptr) {
        fetching.AddOperands(*call.epilogue,
                             {pixels.begin, pixels.size(), slice.begin, slice.size()},
                             call.result + pixels.begin * lines_.channels() + slice.begin);
      }
    }
    lines_.ForEachLine(
        call.first, positions, slice, scratch, fetching,
        [&](const DepthwiseLoops<T>& loops, const DepthwiseLine<T>& line, int64_t at) {
          loops.filter(line, call.second + slice.begin, call.result + at);
        });
    if (call.epilogue == nullptr) return;
    grid_.ForEachPart(*call.epilogue, block, [&](int64_t part, const Grid::Rectangle& done) {
      walk.ForEachRun(lines_.PositionsOf(done.rows), [&](Interval pixels) {
        FinishInPieces(*call.epilogue, part, pixels, slice, scratch);
      });
    });
  }

  CopyLoop copy_ = FindCopyLoop(sizeof(T));
  DepthwiseWalk<T> lines_;
  Grid grid_;
};

// A task sums some slices of the weights over one part of the lines.
template <typename T>
class DepthwiseWeightGradient final : public Conv<T> {
 public:
  explicit DepthwiseWeightGradient(const ConvShape& shape)
      : lines_(shape, ConvPass::kForward),
        partials_{std::min(lines_.rows(), AffordableParts(shape)), shape.weights()},
        grid_({.columns = lines_.slices(), .layers = partials_.parts, .row_cost = 0.2}) {
    this->needs_ = {
        .scratch_bytes = partials_.scratch_bytes(),
        .thread_scratch_bytes =
            lines_.scratch_bytes() + lines_.taps() * lines_.weight_step() * int64_t{sizeof(T)},
        .splits = grid_.needs().splits};
  }

  void Run(const ConvCall<T>& call) const override {
    grid_.Run(call.workers, nullptr, [&](const Grid::Rectangle& block, std::byte* scratch) {
      RunPart(call, block.layer, block.columns, scratch);
    });
    partials_.AddUp(call);
  }

 private:
  void RunPart(const ConvCall<T>& call, int64_t part, Interval slices, std::byte* scratch) const {
    const int64_t taps = lines_.taps();
    const int64_t step = lines_.weight_step();
    const Interval channels = lines_.ChannelsOf(slices);
    const Interval rows = Cut{lines_.rows(), 1, partials_.parts}.Part(part);
    T* sums = reinterpret_cast<T*>(scratch + lines_.scratch_bytes());
    ClearBlock(sums, step, {0, taps}, channels);
    for (int64_t row = rows.begin; row < rows.end; row += lines_.block_rows()) {
      const Interval positions =
          lines_.PositionsOf({row, std::min(rows.end, row + lines_.block_rows())});
      for (int64_t index = slices.begin; index < slices.end; ++index) {
        const Interval slice = lines_.ChannelsOf({index, index + 1});
        Fetching fetching;
        if (lines_.streams()) lines_.FetchNext(call.first, call.second, positions, index, fetching);
        lines_.ForEachLine(
            call.first, positions, slice, scratch, fetching,
            [&](const DepthwiseLoops<T>& loops, const DepthwiseLine<T>& line, int64_t at) {
              loops.correlate(line, call.second + at, sums + slice.begin);
            });
      }
    }
    CopyMatrix<T>(copy_, partials_.Of(call, part) + channels.begin * taps, {taps, 1},
                  {sums + channels.begin, {1, step}}, channels.size(), taps);
  }

  CopyLoop copy_ = FindCopyLoop(sizeof(T));
  DepthwiseWalk<T> lines_;
  PartialWeights<T> partials_;
  Grid grid_;
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeDepthwiseConv(const ConvShape& shape, ConvPass pass) {
  if (pass == ConvPass::kWeightGradient) return std::make_unique<DepthwiseWeightGradient<T>>(shape);
  return std::make_unique<DepthwiseConv<T>>(shape, pass);
}

template std::unique_ptr<Conv<float>> MakeDepthwiseConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakeDepthwiseConv(const ConvShape&, ConvPass);

}  // namespace flatgrad::kernels
