// Convolutions with many channels, as products in chunks (chunk_loops.h) that skip zeros and may
// round their operands to bfloat16. The forward pass and the input gradient read just the pixels
// that each tap meets, where they lie. So padding costs them nothing, and they can be cut anywhere.
#include <algorithm>
#include <utility>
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

// Rows are pixels, columns the channels of the result, and the depth runs over (tap, channel).
// Packed weights are [panel][tap][word][column].
class ChunkedConv final : public Conv<float> {
 public:
  ChunkedConv(const ConvShape& shape, ConvPass pass, bool pairs)
      : chunks_(pairs),
        walk_(shape, pass),
        plain_(shape, pass, {Multiples(shape.window.taps(), 1)},
               FindGemmBlocks<float>().panel_columns),
        channels_(plain_.channels()),
        columns_(pass == ConvPass::kForward ? shape.out_channels : shape.in_channels),
        taps_(shape.window.taps()),
        words_(DivideRoundingUp(channels_, chunks_.word_size())),
        pack_channels_(std::min(RoundUp(channels_, 2), RoundUp(DivideRoundingUp(128, taps_), 2))),
        pointwise_(walk_.IsPointwise()),
        rounding_(pairs ? FindPairBlocks() : nullptr),
        grid_({.rows = walk_.positions(),
               .columns = DivideRoundingUp(columns_, sliver_),
               .block_rows = kBlockRows,
               .column_group = kSlivers,
               .pixels = walk_.pixels(),
               .row_cost = kRowCost,
               .column_cost = kSliverCost}) {
    needs_ = grid_.needs();
    const int64_t rows = std::min(kBlockRows, walk_.positions());
    // For rounded pixels, or else for a widened chunk of the weights.
    room_ = pairs ? PairBlocks::LeftElements(rows, 2 * std::min(words_, kSlabWords))
                  : kChunkWords * panel_;
    panel_sums_ = rows * panel_;
    const int64_t panels = std::min(kBlockPanels, DivideRoundingUp(columns_, panel_));
    needs_.thread_scratch_bytes = (room_ + panels * panel_sums_) * kBytes;
  }

  Packing packing() const override {
    return {.elements = RoundUp(columns_, lanes_) * taps_ * words_,
            .thread_scratch_bytes =
                WholeLines<float>(pack_channels_ * taps_ * plain_.WidthOf(0)) * kBytes,
            .always = true,
            .may_narrow = rounding_ == nullptr};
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
        chunks_.stack({rows + tap * width, {taps_ * width, 1}}, channels.size(), columns.size(),
                      packed + OffsetOf(columns.begin, tap, channels.begin / chunks_.word_size()),
                      WidthAt(columns.begin));
      }
    });
  }

  void Run(const ConvCall<float>& call) const override {
    grid_.Run(call.workers, call.epilogue, [&](const Grid::Rectangle& block, std::byte* scratch) {
      const int64_t width = EvenLength(block.columns.size(), kBlockPanels * kSlivers, kSlivers);
      for (int64_t first = block.columns.begin; first < block.columns.end; first += width) {
        RunBlock(call, {block.rows, {first, std::min(block.columns.end, first + width)}},
                 first + width < block.columns.end, scratch);
      }
    });
  }

 private:
  // Fetching a chunk of the weights takes as long as 12 rows. With AVX-512, a slab of 200 KiB and
  // the block's 400 KiB of sums stay in the L2 cache.
  static constexpr int64_t kBlockRows = 200;
  static constexpr int64_t kBlockPanels = 4;
  static constexpr int64_t kSlabWords = 4 * kChunkWords;

  // Some words of the pixels that one tap reads for a block.
  struct Slab {
    const Walk::Phase* phase;
    const Walk::Tap* tap;
    Interval words;
    bool ends_phase;
    bool is_last;                // Of the block.
    Grid::Rectangle next_block;  // Of the slab that is likely to follow.
    int64_t next_tap;
    int64_t next_word;
    // [panel][position][column], unless the sums run in the result. There, the lines where two
    // threads meet would move between their cores for every chunk.
    float* sums;
    const float* data;
    int64_t rows;
    int64_t sources[kBlockRows];
    int64_t targets[kBlockRows];
  };

  static Interval SliversOf(const Grid::Rectangle& block, int64_t panel) {
    const int64_t first = block.columns.begin + panel * kSlivers;
    return {first, std::min(block.columns.end, first + kSlivers)};
  }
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
    return {words.begin * chunks_.word_size(),
            std::min(channels_, words.end * chunks_.word_size())};
  }

  // If the block `continues`, the one to its right comes next, and else the one below.
  void RunBlock(const ConvCall<float>& call, const Grid::Rectangle& block, bool continues,
                std::byte* scratch) const {
    const Interval columns = ColumnsOf(block.columns);
    if (walk_.leaves_gaps()) {
      walk_.ForEachRun(
          block.rows, [&](Interval pixels) { ClearBlock(call.result, columns_, pixels, columns); });
    }
    Grid::Rectangle next = block;
    if (continues) {
      next.columns = {block.columns.end, block.columns.end + kSlivers};
    } else {
      next.rows = {block.rows.end, std::min(walk_.positions(), block.rows.end + block.rows.size())};
    }
    auto* room = reinterpret_cast<float*>(scratch);
    const bool in_result = pointwise_ && (words_ <= 2 * kChunkWords || columns.size() == columns_);
    Slab slab;
    slab.sums = in_result ? nullptr : room + room_;
    for (const Walk::Phase& phase : walk_.phases()) {
      for (int64_t panel = 0; !pointwise_ && panel * panel_ < columns.size(); ++panel) {
        std::fill_n(slab.sums + panel * panel_sums_, block.rows.size() * SumStep(block), 0);
      }
      for (const Walk::Tap& tap : phase.taps) {
        for (int64_t word = 0; word < words_; word += kSlabWords) {
          slab.phase = &phase;
          slab.tap = &tap;
          slab.words = {word, std::min(words_, word + kSlabWords)};
          const bool ends_tap = slab.words.end == words_;
          slab.ends_phase = ends_tap && &tap == &phase.taps.back();
          slab.is_last = slab.ends_phase && &phase == &walk_.phases().back();
          slab.next_block = slab.is_last ? next : block;
          slab.next_word = ends_tap ? 0 : slab.words.end;
          slab.next_tap = slab.is_last      ? 0
                          : slab.ends_phase ? (&phase + 1)->taps[0].number
                                            : (&tap + (ends_tap ? 1 : 0))->number;
          ListRows(call.first, block, room, slab);
          MultiplySlab(call, block, slab, scratch);
        }
      }
    }
  }

  int64_t SumStep(const Grid::Rectangle& block) const {
    return std::min(panel_, block.columns.size() * sliver_);
  }

  // Pixels that must be rounded go to `room`.
  void ListRows(const float* source, const Grid::Rectangle& block, float* room, Slab& slab) const {
    const Interval channels = ChannelsOf(slab.words);
    const int64_t step = walk_.width().step;
    const int64_t target_step = slab.sums != nullptr ? SumStep(block) : columns_;
    int64_t position = 0;  // In the block.
    const int64_t room_step = RoundUp(slab.words.size(), lanes_);
    source += channels.begin;
    slab.data = rounding_ != nullptr ? room : source;
    slab.rows = 0;
    walk_.ForEachLine(block.rows, [&](const Walk::Line& line) {
      const int64_t pixels = walk_.TargetsOf(line, *slab.phase).inside.end;
      const auto [first, inside] = walk_.SourcesOf(line, *slab.tap, step, pixels);
      const int64_t to =
          (std::exchange(position, position + line.count) + inside.begin) * target_step;
      if (inside.size() == 0) return;
      int64_t from = (first + inside.begin * step) * channels_;
      int64_t from_step = std::min(step, walk_.width().source) * channels_;
      if (rounding_ != nullptr) {
        rounding_->round_left({source + from, {from_step, 1}}, inside.size(), channels.size(),
                              room + slab.rows * room_step);
        from = slab.rows * room_step;
        from_step = room_step;
      }
      const int64_t row = slab.rows;
      const int64_t count = inside.size();
      for (int64_t i = 0; i < count; ++i) slab.sources[row + i] = from + i * from_step;
      for (int64_t i = 0; i < count; ++i) slab.targets[row + i] = to + i * target_step;
      slab.rows += count;
    });
  }

  void MultiplySlab(const ConvCall<float>& call, const Grid::Rectangle& block, const Slab& slab,
                    std::byte* scratch) const {
    const int64_t chunks = slab.rows == 0 ? 0 : DivideRoundingUp(slab.words.size(), kChunkWords);
    const int64_t panels = DivideRoundingUp(block.columns.size(), kSlivers);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Interval slivers = SliversOf(block, panel);
      const Interval columns = ColumnsOf(slivers);
      float* sums = slab.sums != nullptr
                        ? slab.sums + panel * panel_sums_
                        : call.result + block.rows.begin * columns_ + columns.begin;
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t word = slab.words.begin + chunk * kChunkWords;
        const int64_t words = std::min(kChunkWords, words_ - word);
        Fetching fetching;
        FetchImages(call, block, slab, panel, chunk, fetching);
        if (chunk + 1 < chunks) {
          FetchWeights(call, slivers, slab.tap->number, word + kChunkWords, fetching);
        } else if (panel + 1 < panels) {
          FetchWeights(call, SliversOf(block, panel + 1), slab.tap->number, slab.words.begin,
                       fetching);
        } else if (panels > 1 || words_ * taps_ > kChunkWords) {
          FetchWeights(call, SliversOf(slab.next_block, 0), slab.next_tap, slab.next_word,
                       fetching);
        }
        chunks_.Multiply(
            {.a = slab.data + chunk * kChunkWords,
             .a_rows = slab.sources,
             .a_depths = depths_.data(),
             .b = PackedRows(call, OffsetOf(columns.begin, slab.tap->number, word), words,
                             RoundUp(columns.size(), lanes_), WidthAt(columns.begin),
                             reinterpret_cast<float*>(scratch)),
             .b_step = WidthAt(columns.begin),
             .c = sums,
             .c_rows = slab.targets,
             .rows = slab.rows,
             .columns = columns.size(),
             .depth = words,
             .accumulate = !pointwise_ || word > 0,
             .fetching = &fetching},
            /*transposed=*/false);
      }
      if (slab.ends_phase && slab.sums != nullptr)
        StorePhase(sums, block, *slab.phase, columns, call.result);
      if (!slab.is_last || call.epilogue == nullptr) continue;
      grid_.ForEachPart(
          *call.epilogue, {block.rows, slivers}, [&](int64_t part, const Grid::Rectangle& done) {
            walk_.ForEachRun(done.rows, [&](Interval pixels) {
              FinishInPieces(*call.epilogue, part, pixels, ColumnsOf(done.columns), scratch);
            });
          });
    }
  }

  // Copies the sums of one panel to the phase's pixels.
  void StorePhase(const float* sums, const Grid::Rectangle& block, const Walk::Phase& phase,
                  Interval columns, float* result) const {
    const int64_t step = std::min(walk_.width().period, walk_.width().result) * columns_;
    walk_.ForEachLine(block.rows, [&](const Walk::Line& line) {
      const auto [first, inside] = walk_.TargetsOf(line, phase);
      CopyMatrix<float>(copy_, result + first * columns_ + columns.begin, {step, 1},
                        {sums, {SumStep(block), 1}}, inside.end, columns.size());
      sums += line.count * SumStep(block);
    });
  }

  void FetchWeights(const ConvCall<float>& call, Interval slivers, int64_t tap, int64_t word,
                    Fetching& fetching) const {
    const Interval columns = ColumnsOf(slivers);
    fetching.Add(PackedFootprint(call, OffsetOf(columns.begin, tap, word),
                                 RoundUp(columns.size(), lanes_), WidthAt(columns.begin)),
                 {0, std::min(kChunkWords, words_ - word)});
  }

  // One chunk's share of what its panel's epilogue reads, and in a pointwise layer of the next
  // slab.
  void FetchImages(const ConvCall<float>& call, const Grid::Rectangle& block, const Slab& slab,
                   int64_t panel, int64_t chunk, Fetching& fetching) const {
    const int64_t chunks = DivideRoundingUp(slab.words.size(), kChunkWords);
    const int64_t panels = DivideRoundingUp(block.columns.size(), kSlivers);
    const int64_t row = slab.next_block.rows.begin;
    const int64_t rows = slab.next_block.rows.size();
    if (pointwise_ && rows > 0) {
      const Interval channels = ChannelsOf({slab.next_word, slab.next_word + kSlabWords});
      fetching.Add(
          FootprintOf(call.first + row * channels_ + channels.begin, channels.size(), channels_),
          Cut{rows, 1, panels * chunks}.Part(panel * chunks + chunk));
    }
    if (!slab.is_last || call.epilogue == nullptr || walk_.positions() < walk_.pixels()) return;
    const Interval columns = ColumnsOf(SliversOf(block, panel));
    const Interval share = Cut{block.rows.size(), 1, chunks}.Part(chunk);
    const int64_t first = block.rows.begin + share.begin;
    fetching.AddOperands(*call.epilogue, {first, share.size(), columns.begin, columns.size()},
                         call.result + first * columns_ + columns.begin);
  }

  Chunks chunks_;
  int64_t lanes_ = chunks_.lanes();
  int64_t panel_ = chunks_.panel_columns();
  int64_t sliver_ = panel_ / kSlivers;
  Walk walk_;
  WeightPanels<float> plain_;
  int64_t channels_;  // Of the source.
  int64_t columns_;
  int64_t taps_;
  int64_t words_;          // In a pixel of the source.
  int64_t pack_channels_;  // Packed at a time, by way of the L1 cache.
  int64_t room_ = 0;       // In a thread's scratch, before the sums.
  int64_t panel_sums_ = 0;
  CopyLoop copy_ = FindCopyLoop(kBytes);
  bool pointwise_;
  const PairBlocks* rounding_;  // Null for float32.
  Grid grid_;
  std::vector<int64_t> depths_ = Multiples(kChunkWords, 1);
};

}  // namespace

std::unique_ptr<Conv<float>> MakeChunkedConv(const ConvShape& shape, ConvPass pass, bool pairs) {
  if (pass == ConvPass::kWeightGradient) return MakeChunkedWeightGradient(shape, pairs);
  return std::make_unique<ChunkedConv>(shape, pass, pairs);
}

}  // namespace flatgrad::kernels
