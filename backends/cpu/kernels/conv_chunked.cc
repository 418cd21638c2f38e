// Convolutions with many channels, as products in chunks (chunk_loops.h) that skip zeros and may
// round their operands to bfloat16. Nothing is copied but the pixels that a tap really meets, so
// the result can be cut anywhere, and padding costs the forward pass and the input gradient
// nothing.
#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/cpu/kernels/chunk_loops.h"
#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_walk.h"
#include "backends/cpu/kernels/conv_weights.h"
#include "backends/cpu/kernels/copy.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kBytes = sizeof(float);
// The grid's columns are slivers of a chunk's width, for when there are more threads than panels.
constexpr int64_t kSlivers = 4;
// In the time of one row of one sliver, some 25 cycles at half zeros: gathering a row and starting
// its sums, and bringing a sliver of the right operand from the outer caches.
constexpr double kRowCost = 1.5;
constexpr double kSliverCost = 12;

// Memory that a chunk's product fetches for later ones.
class Fetching {
 public:
  // One of `shares` equal shares of some rows.
  void Add(const Footprint& footprint, int64_t rows, int64_t share = 0, int64_t shares = 1) {
    const Interval some = Cut{rows, 1, shares}.Part(share);
    errands_.Add(
        {footprint.data + some.begin * footprint.row_bytes, footprint.bytes, footprint.row_bytes},
        some.size());
    lines_ += some.size() * DivideRoundingUp(footprint.bytes, kAlignmentBytes);
  }

  void Multiply(const ChunkLoops& loops, ChunkProduct product) {
    constexpr int64_t kMostLines = 16;  // More than memory delivers in the time of a row.
    product.errands = &errands_;
    product.errand_lines = std::min(kMostLines, DivideRoundingUp(lines_, product.rows));
    loops.multiply(product);
  }

 private:
  Errands errands_;
  int64_t lines_ = 0;
};

std::vector<int64_t> AllTaps(const ConvShape& shape) {
  std::vector<int64_t> taps(shape.window.taps());
  std::iota(taps.begin(), taps.end(), 0);
  return taps;
}

// Each pixel of the result reads just the one in its own place.
bool IsPointwise(const Walk& walk) {
  return std::ranges::all_of(walk.axes(), [](const Walk::Axis& axis) {
    return axis.offsets == std::vector<int64_t>{0} && axis.source == axis.result &&
           axis.step * axis.period == 1;
  });
}

// Rows are pixels, columns the channels of the result, and the depth runs over (tap, channel).
// Packed weights are [panel][tap][word][column].
class ChunkedConv final : public Conv<float> {
 public:
  ChunkedConv(const ConvShape& shape, ConvPass pass, bool pairs)
      : loops_(FindChunkLoops(pairs)),
        walk_(shape, pass),
        plain_(shape, pass, {AllTaps(shape)}, FindGemmBlocks<float>().panel_columns),
        channels_(plain_.channels()),
        columns_(pass == ConvPass::kForward ? shape.out_channels : shape.in_channels),
        taps_(shape.window.taps()),
        words_(DivideRoundingUp(channels_, loops_.word_size)),
        pack_channels_(std::min(RoundUp(channels_, 2), RoundUp(DivideRoundingUp(128, taps_), 2))),
        block_rows_(std::min(kBlockRows, walk_.positions())),
        pointwise_(IsPointwise(walk_)),
        grid_({.rows = walk_.positions(),
               .columns = DivideRoundingUp(columns_, sliver_),
               .block_rows = kBlockRows,
               .column_group = kSlivers,
               .pixels = walk_.pixels(),
               .row_cost = kRowCost,
               .column_cost = kSliverCost}) {
    needs_ = grid_.needs();
    const int64_t slab_rows = kSlabChunks * block_rows_ + kSpareRows;
    needs_.thread_scratch_bytes = WholeLines<float>(slab_rows * kChunkWords) * kBytes;
  }

  Packing packing() const override {
    return {.elements = RoundUp(columns_, lanes_) * taps_ * words_,
            .thread_scratch_bytes =
                WholeLines<float>(pack_channels_ * taps_ * plain_.WidthOf(0)) * kBytes,
            .always = true};
  }

  void Pack(const float* weights, float* packed, const Workers& workers) const override {
    const int64_t pieces = DivideRoundingUp(channels_, pack_channels_);
    workers.For(plain_.count() * pieces, [&](int64_t task, std::byte* scratch) {
      const auto [panel, channels] = plain_.InOrderOfMemory(task, pack_channels_);
      const Interval columns = plain_.ColumnsOf(panel);
      const int64_t width = plain_.WidthOf(panel);
      auto* rows = reinterpret_cast<float*>(scratch);
      plain_.PackRows(weights, panel, 0, channels, rows);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        loops_.stack({rows + tap * width, {taps_ * width, 1}}, channels.size(), columns.size(),
                     packed + OffsetOf(columns.begin, tap, channels.begin / loops_.word_size),
                     WidthAt(columns.begin));
      }
    });
  }

  void Run(const ConvCall<float>& call) const override {
    grid_.Run(call.workers, call.epilogue, [&](const Grid::Rectangle& block, std::byte* scratch) {
      RunBlock(call, block, scratch);
    });
  }

 private:
  // Fetching a chunk of the weights takes as long as 12 rows. A slab of 200 KiB and the block's
  // results stay in the L2 cache.
  static constexpr int64_t kBlockRows = 200;
  static constexpr int64_t kSlabChunks = 4;
  static constexpr int64_t kSlabWords = kSlabChunks * kChunkWords;

  // Some words of the pixels that one tap reads for a block.
  struct Slab {
    int64_t tap;
    Interval words;
    bool is_first;  // Of the block.
    bool is_last;
    int64_t next_tap;
    int64_t next_word;
    float* data;
    int64_t rows = 0;
    uint64_t masks[kSlabChunks * kBlockRows];
    int64_t targets[kBlockRows];
  };

  Interval ColumnsOf(Interval slivers) const {
    return {slivers.begin * sliver_, std::min(columns_, slivers.end * sliver_)};
  }
  int64_t WidthAt(int64_t column) const {
    return std::min(panel_, RoundUp(columns_, lanes_) - column / panel_ * panel_);
  }
  int64_t OffsetOf(int64_t column, int64_t tap, int64_t word) const {
    const int64_t within = column % panel_;
    return (column - within) * taps_ * words_ + (tap * words_ + word) * WidthAt(column) + within;
  }
  Interval ChannelsOf(Interval words) const {
    return {words.begin * loops_.word_size, std::min(channels_, words.end * loops_.word_size)};
  }

  void RunBlock(const ConvCall<float>& call, const Grid::Rectangle& block,
                std::byte* scratch) const {
    if (!pointwise_) {
      walk_.ForEachRun(block.rows, [&](Interval pixels) {
        ClearBlock(call.result, columns_, pixels, ColumnsOf(block.columns));
      });
    }
    Slab slab;
    slab.data = reinterpret_cast<float*>(scratch);
    slab.is_first = true;
    for (const Walk::Phase& phase : walk_.phases()) {
      for (const Walk::Tap& tap : phase.taps) {
        for (int64_t word = 0; word < words_; word += kSlabWords) {
          slab.tap = tap.number;
          slab.words = {word, std::min(words_, word + kSlabWords)};
          const bool ends_tap = slab.words.end == words_;
          const bool ends_phase = ends_tap && &tap == &phase.taps.back();
          slab.is_last = ends_phase && &phase == &walk_.phases().back();
          slab.next_word = ends_tap ? 0 : slab.words.end;
          slab.next_tap = slab.is_last ? 0
                          : ends_phase ? (&phase + 1)->taps[0].number
                                       : (&tap + (ends_tap ? 1 : 0))->number;
          Gather(call.first, block.rows, phase, tap, slab);
          MultiplySlab(call, block, slab, scratch);
          slab.is_first = false;
        }
      }
    }
  }

  void Gather(const float* source, Interval positions, const Walk::Phase& phase,
              const Walk::Tap& tap, Slab& slab) const {
    const Interval channels = ChannelsOf(slab.words);
    const int64_t step = walk_.width().step;
    slab.rows = 0;
    walk_.ForEachLine(positions, [&](const Walk::Line& line) {
      const Walk::Pixels targets = walk_.TargetsOf(line, phase);
      const auto [first, inside] = walk_.SourcesOf(line, tap, step, targets.inside.end);
      if (inside.size() == 0) return;
      loops_.gather({source + (first + inside.begin * step) * channels_ + channels.begin,
                     {std::min(step, walk_.width().source) * channels_, 1}},
                    inside.size(), channels.size(), slab.data + slab.rows * kChunkWords,
                    slab.masks + slab.rows, block_rows_);
      for (int64_t i = inside.begin; i < inside.end; ++i) {
        slab.targets[slab.rows++] = (targets.first + i * walk_.width().period) * columns_;
      }
    });
  }

  void MultiplySlab(const ConvCall<float>& call, const Grid::Rectangle& block, const Slab& slab,
                    std::byte* scratch) const {
    const int64_t chunks = DivideRoundingUp(slab.words.size(), kChunkWords);
    const int64_t panels = DivideRoundingUp(block.columns.size(), kSlivers);
    const bool finishes = slab.is_last && call.epilogue != nullptr;
    for (int64_t panel = 0; panel < panels; ++panel) {
      const int64_t sliver = block.columns.begin + panel * kSlivers;
      const Interval slivers = {sliver, std::min(block.columns.end, sliver + kSlivers)};
      const Interval columns = ColumnsOf(slivers);
      Footprint footprints[Epilogue::kMaxFootprints];
      const int streams = finishes && walk_.positions() == walk_.pixels()
                              ? call.epilogue->Footprints({block.rows.begin, block.rows.size(),
                                                           columns.begin, columns.size()},
                                                          footprints)
                              : 0;
      const float* corner = call.result + block.rows.begin * columns_ + columns.begin;
      for (int64_t chunk = 0; slab.rows > 0 && chunk < chunks; ++chunk) {
        const int64_t word = slab.words.begin + chunk * kChunkWords;
        Fetching fetching;
        if (pointwise_)
          FetchSource(call, block, slab, panel * chunks + chunk, panels * chunks, fetching);
        for (int i = 0; i < streams; ++i) {
          if (footprints[i].data == reinterpret_cast<const std::byte*>(corner)) continue;
          fetching.Add(footprints[i], block.rows.size(), chunk, chunks);
        }
        if (chunk + 1 < chunks) {
          FetchWeights(call, columns, slab.tap, word + kChunkWords, fetching);
        } else if (panel + 1 < panels) {
          FetchWeights(call, ColumnsOf({slivers.end, slivers.end + kSlivers}), slab.tap,
                       slab.words.begin, fetching);
        } else {
          FetchWeights(call, ColumnsOf({block.columns.begin, block.columns.end}), slab.next_tap,
                       slab.next_word, fetching);
        }
        fetching.Multiply(loops_,
                          {.a = {slab.data + chunk * block_rows_ * kChunkWords, {kChunkWords, 1}},
                           .masks = slab.masks + chunk * block_rows_,
                           .b = call.second + OffsetOf(columns.begin, slab.tap, word),
                           .b_step = WidthAt(columns.begin),
                           .c = call.result + columns.begin,
                           .c_rows = slab.targets,
                           .rows = slab.rows,
                           .columns = columns.size(),
                           .words = std::min(kChunkWords, words_ - word),
                           .accumulate = !pointwise_ || !slab.is_first || chunk > 0});
      }
      if (!finishes) continue;
      grid_.ForEachPart(
          *call.epilogue, {block.rows, slivers}, [&](int64_t part, const Grid::Rectangle& done) {
            walk_.ForEachRun(done.rows, [&](Interval pixels) {
              FinishInPieces(*call.epilogue, part, pixels, ColumnsOf(done.columns), scratch);
            });
          });
    }
  }

  // The chunk at this word, in the first panel of `columns`.
  void FetchWeights(const ConvCall<float>& call, Interval columns, int64_t tap, int64_t word,
                    Fetching& fetching) const {
    const float* first = call.second + OffsetOf(columns.begin, tap, word);
    const int64_t width = WidthAt(columns.begin);
    const int64_t words = std::min(kChunkWords, words_ - word);
    if (RoundUp(columns.size(), lanes_) >= width)
      return fetching.Add(FootprintOf(first, words * width, 0), 1);
    fetching.Add(FootprintOf(first, columns.size(), width), words);
  }

  // The next slab of a pointwise layer, which after the last is the first of the block below.
  void FetchSource(const ConvCall<float>& call, const Grid::Rectangle& block, const Slab& slab,
                   int64_t share, int64_t shares, Fetching& fetching) const {
    const int64_t row = slab.is_last ? block.rows.end : block.rows.begin;
    const int64_t rows = std::min(block.rows.size(), walk_.positions() - row);
    const Interval channels = ChannelsOf({slab.next_word, slab.next_word + kSlabWords});
    if (rows == 0) return;
    fetching.Add(
        FootprintOf(call.first + row * channels_ + channels.begin, channels.size(), channels_),
        rows, share, shares);
  }

  const ChunkLoops& loops_;
  int64_t lanes_ = FindGemmBlocks<float>().lanes;
  int64_t panel_ = kChunkVectors * lanes_;  // Columns.
  int64_t sliver_ = panel_ / kSlivers;
  Walk walk_;
  WeightPanels<float> plain_;
  int64_t channels_;  // Of the source.
  int64_t columns_;
  int64_t taps_;
  int64_t words_;          // In a pixel of the source.
  int64_t pack_channels_;  // Packed at a time, by way of the L1 cache.
  int64_t block_rows_;
  bool pointwise_;
  Grid grid_;
};

// Rows are (tap, input channel), columns the output channels, and the depth runs over pixels, so
// the zeros that it skips are those of x. A block sums in its scratch, and then transposes the
// sums.
class ChunkedWeightGradient final : public Conv<float> {
 public:
  ChunkedWeightGradient(const ConvShape& shape, bool pairs)
      : loops_(FindChunkLoops(pairs)),
        walk_(shape, ConvPass::kForward),
        channels_(shape.in_channels),
        filters_(shape.out_channels),
        taps_(shape.window.taps()),
        block_channels_(EvenLength(channels_, kBlockRows / taps_, lanes_)),
        block_filters_(EvenLength(filters_, kBlockSums / (block_channels_ * taps_), panel_)),
        pitch_(OddLines<float>(block_channels_ * taps_ + kSpareRows)),
        pointwise_(IsPointwise(walk_)) {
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
        .thread_scratch_bytes = WholeLines<float>(WholeLines<float>(room) + 4 * rows) * kBytes,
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

  int64_t chunk_pixels() const { return kChunkWords * loops_.word_size; }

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
    auto* masks = reinterpret_cast<uint64_t*>(
        left + WholeLines<float>(sums - left + most_rows * block_filters_));
    auto* targets = reinterpret_cast<int64_t*>(masks + most_rows);
    for (int64_t tap = 0, row = 0; tap < taps_; ++tap) {
      for (int64_t c = 0; c < channels.size(); ++c) targets[row++] = (c * taps_ + tap) * panel_;
    }

    const Interval all = Cut{walk_.positions(), chunk_pixels(), partials_.parts}.Part(part);
    for (int64_t first = all.begin; first < all.end; first += chunk_pixels()) {
      const int64_t pixels = std::min(chunk_pixels(), all.end - first);
      const int64_t words = DivideRoundingUp(pixels, loops_.word_size);
      const int64_t next = first + pixels;
      const int64_t coming = std::min(chunk_pixels(), all.end - next);
      if (pointwise_) {
        loops_.stack({call.first + first * channels_ + channels.begin, {channels_, 1}}, pixels,
                     rows, left, pitch_);
      } else {
        Gather(call.first, {first, next}, channels, left);
        if (loops_.word_size > 1) loops_.stack({left, {pitch_, 1}}, pixels, rows, left, pitch_);
      }
      loops_.mask_columns(left, pitch_, words, rows, masks);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t columns = Piece(filters.size(), panel_, panel).size();
        const int64_t width = RoundUp(columns, lanes_);
        const float* dy = call.second + filters.begin;
        loops_.stack({dy + first * filters_ + panel * panel_, {filters_, 1}}, pixels, columns,
                     right, width);
        Fetching fetching;
        if (coming > 0)
          fetching.Add(FootprintOf(dy + next * filters_, filters.size(), filters_), coming, panel,
                       panels);
        if (coming > 0 && pointwise_) {
          fetching.Add(FootprintOf(call.first + next * channels_ + channels.begin, rows, channels_),
                       coming, panel, panels);
        }
        fetching.Multiply(loops_, {.a = {left, {1, pitch_}},
                                   .masks = masks,
                                   .b = right,
                                   .b_step = width,
                                   .c = sums + panel * rows * panel_,
                                   .c_rows = targets,
                                   .rows = rows,
                                   .columns = width,
                                   .words = words,
                                   .accumulate = first > all.begin});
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

  const ChunkLoops& loops_;
  CopyLoop copy_ = FindCopyLoop(kBytes);
  int64_t lanes_ = FindGemmBlocks<float>().lanes;
  int64_t panel_ = kChunkVectors * lanes_;  // Columns.
  int64_t sliver_ = panel_ / kSlivers;
  Walk walk_;
  int64_t channels_;
  int64_t filters_;
  int64_t taps_;
  int64_t block_channels_;
  int64_t block_filters_;
  int64_t pitch_;  // Of the left operand's pixels.
  bool pointwise_;
  PartialWeights<float> partials_;
  Grid grid_;
};

}  // namespace

std::unique_ptr<Conv<float>> MakeChunkedConv(const ConvShape& shape, ConvPass pass, bool pairs) {
  if (pass == ConvPass::kWeightGradient)
    return std::make_unique<ChunkedWeightGradient>(shape, pairs);
  return std::make_unique<ChunkedConv>(shape, pass, pairs);
}

}  // namespace flatgrad::kernels
