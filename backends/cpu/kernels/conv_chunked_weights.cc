// The weight gradient of a convolution with many channels, as products in chunks (chunk_loops.h).
//
// Rows are (tap, input channel), columns the output channels, and the depth runs over pixels, so
// the zeros that it skips are those of x. A block sums in its scratch, and then transposes the
// sums.
#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/chunk_loops.h"
#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_walk.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kBytes = sizeof(float);

class ChunkedWeightGradient final : public Conv<float> {
 public:
  ChunkedWeightGradient(const ConvShape& shape, bool pairs)
      : chunks_(pairs),
        walk_(shape, ConvPass::kForward),
        channels_(shape.in_channels),
        filters_(shape.out_channels),
        taps_(shape.window.taps()),
        block_channels_(EvenLength(channels_, kBlockRows / taps_, lanes_)),
        block_filters_(EvenLength(filters_, kBlockSums / (block_channels_ * taps_), panel_)),
        pitch_(OddLines<float>(block_channels_ * taps_)),
        pointwise_(walk_.IsPointwise()) {
    const int64_t chunks = DivideRoundingUp(walk_.positions(), chunk_pixels());
    partials_ = {std::min(chunks, AffordableParts(shape)), shape.weights()};
    const auto vector_rows = static_cast<double>(lanes_ * taps_);
    grid_ = Grid({.rows = DivideRoundingUp(channels_, lanes_),
                  .columns = DivideRoundingUp(filters_, sliver_),
                  .layers = partials_.parts,
                  .block_rows = block_channels_ / lanes_,
                  .column_group = kSlivers,
                  .row_cost = kRowCost,
                  .column_cost = kSliverCost / vector_rows});
    const int64_t rows = block_channels_ * taps_;
    const int64_t room = chunk_pixels() * pitch_ + kChunkWords * panel_ + rows * block_filters_;
    needs_ = {
        .scratch_bytes = partials_.scratch_bytes(),
        .thread_scratch_bytes = WholeLines<float>(WholeLines<float>(room) + 2 * rows) * kBytes,
        .splits = grid_.needs().splits};
  }

  void Run(const ConvCall<float>& call) const override {
    grid_.Run(call.workers, nullptr, [&](const Grid::Rectangle& block, std::byte* scratch) {
      const Interval channels = {block.rows.begin * lanes_,
                                 std::min(channels_, block.rows.end * lanes_)};
      const int64_t end = std::min(filters_, block.columns.end * sliver_);
      for (int64_t first = block.columns.begin * sliver_; first < end; first += block_filters_) {
        RunBlock(call, block.layer, channels, {first, std::min(end, first + block_filters_)},
                 reinterpret_cast<float*>(scratch));
      }
    });
    partials_.AddUp(call);
  }

 private:
  // Copying dy then takes a few percent of the time, and the sums stay in the L2 cache.
  static constexpr int64_t kBlockRows = 288;
  static constexpr int64_t kBlockSums = 72 << 10;

  int64_t chunk_pixels() const { return kChunkWords * chunks_.word_size(); }

  // Fills `left` as [pixel][tap][channel], with zeros for the padding.
  void Gather(const float* x, Interval positions, Interval channels, float* left) const {
    const int64_t step = walk_.width().step;
    walk_.ForEachLine(positions, [&](const Walk::Line& line) {
      for (const Walk::Tap& tap : walk_.phases()[0].taps) {
        const auto [first, inside] = walk_.SourcesOf(line, tap, step, line.count);
        const Interval columns = Piece(pitch_, channels.size(), tap.number);
        ClearBlock(left, pitch_, {0, inside.begin}, columns);
        ClearBlock(left, pitch_, {inside.end, line.count}, columns);
        if (inside.size() == 0) continue;
        CopyMatrix<float>(copy_, left + inside.begin * pitch_ + columns.begin, {pitch_, 1},
                          {x + (first + inside.begin * step) * channels_ + channels.begin,
                           {std::min(step, walk_.width().source) * channels_, 1}},
                          inside.size(), channels.size());
      }
      left += line.count * pitch_;
    });
  }

  void RunBlock(const ConvCall<float>& call, int64_t part, Interval channels, Interval filters,
                float* left) const {
    const int64_t rows = channels.size() * taps_;
    const int64_t most_rows = block_channels_ * taps_;
    const int64_t panels = DivideRoundingUp(filters.size(), panel_);
    float* right = left + chunk_pixels() * pitch_;
    float* sums = right + kChunkWords * panel_;  // [panel][channel][tap][filter]
    auto* targets = reinterpret_cast<int64_t*>(
        left + WholeLines<float>(sums - left + most_rows * block_filters_));
    for (int64_t tap = 0, row = 0; tap < taps_; ++tap) {
      for (int64_t c = 0; c < channels.size(); ++c) targets[row++] = (c * taps_ + tap) * panel_;
    }

    const Interval all = Cut{walk_.positions(), chunk_pixels(), partials_.parts}.Part(part);
    for (int64_t first = all.begin; first < all.end; first += chunk_pixels()) {
      const int64_t pixels = std::min(chunk_pixels(), all.end - first);
      const int64_t words = DivideRoundingUp(pixels, chunks_.word_size());
      const int64_t next = first + pixels;
      const int64_t coming = std::min(chunk_pixels(), all.end - next);
      if (pointwise_) {
        chunks_.stack({call.first + first * channels_ + channels.begin, {channels_, 1}}, pixels,
                      rows, left, pitch_);
      } else {
        Gather(call.first, {first, next}, channels, left);
        if (chunks_.word_size() > 1) chunks_.stack({left, {pitch_, 1}}, pixels, rows, left, pitch_);
      }
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t columns = Piece(filters.size(), panel_, panel).size();
        const int64_t width = RoundUp(columns, lanes_);
        const float* dy = call.second + filters.begin;
        chunks_.stack({dy + first * filters_ + panel * panel_, {filters_, 1}}, pixels, columns,
                      right, width);
        Fetching fetching;
        const Interval share = Cut{coming, 1, panels}.Part(panel);
        if (coming > 0)
          fetching.Add(FootprintOf(dy + next * filters_, filters.size(), filters_), share);
        if (coming > 0 && pointwise_) {
          fetching.Add(FootprintOf(call.first + next * channels_ + channels.begin, rows, channels_),
                       share);
        }
        chunks_.Multiply({.a = left,
                          .a_rows = rows_.data(),
                          .a_depths = depths_.data(),
                          .b = right,
                          .b_step = width,
                          .c = sums + panel * rows * panel_,
                          .c_rows = targets,
                          .rows = rows,
                          .columns = width,
                          .depth = words,
                          .accumulate = first > all.begin,
                          .fetching = &fetching},
                         /*transposed=*/true);
      }
    }

    const int64_t filter = channels_ * taps_;
    float* dw = partials_.Of(call, part) + filters.begin * filter + channels.begin * taps_;
    for (int64_t panel = 0; panel < panels; ++panel) {
      CopyMatrix<float>(copy_, dw + panel * panel_ * filter, {filter, 1},
                        {sums + panel * rows * panel_, {1, panel_}},
                        Piece(filters.size(), panel_, panel).size(), rows);
    }
  }

  Chunks chunks_;
  CopyLoop copy_ = FindCopyLoop(kBytes);
  int64_t lanes_ = chunks_.lanes();
  int64_t panel_ = chunks_.panel_columns();
  int64_t sliver_ = panel_ / kSlivers;
  Walk walk_;
  int64_t channels_;
  int64_t filters_;
  int64_t taps_;
  int64_t block_channels_;
  int64_t block_filters_;
  int64_t pitch_;  // Of the left operand's pixels.
  bool pointwise_;
  std::vector<int64_t> rows_ = Multiples(block_channels_ * taps_, 1);
  std::vector<int64_t> depths_ = Multiples(kChunkWords, pitch_);
  PartialWeights<float> partials_;
  Grid grid_;
};

}  // namespace

std::unique_ptr<Conv<float>> MakeChunkedWeightGradient(const ConvShape& shape, bool pairs) {
  return std::make_unique<ChunkedWeightGradient>(shape, pairs);
}

}  // namespace flatgrad::kernels
