// Depthwise convolution (depthwise_walk.h). Lanes run across the groups, each of
// which is one channel. Weights are taken as [tap][channel].
#include <algorithm>

#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/depthwise_walk.h"

namespace flatgrad::kernels {
namespace {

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
        call.first, positions, slice, scratch, lines_.streams() ? &fetching : nullptr,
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
            call.first, positions, slice, scratch, lines_.streams() ? &fetching : nullptr,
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
