// Direct convolution: each pass is a matrix product over patches (conv_patches.h).
#include <vector>

#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_patches.h"
#include "backends/cpu/kernels/conv_weights.h"
#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/indexed_product.h"

namespace flatgrad::kernels {
namespace {

// A panel of this depth stays near the core while every row of a block meets it.
constexpr int64_t kDepth = 288;

std::vector<std::vector<int64_t>> TapsOf(const Patches& patches) {
  std::vector<std::vector<int64_t>> taps;
  for (const Patches::Phase& phase : patches.phases()) taps.push_back(phase.taps);
  return taps;
}

// Rows are the pixels of a block, columns the channels of the result, and the depth runs over
// (channel, tap). The grid has a row for each block, and a column for each panel.
template <typename T>
class DirectConv final : public Conv<T> {
 public:
  DirectConv(const ConvShape& shape, ConvPass pass)
      : source_channels_(shape.groups *
                         (pass == ConvPass::kForward ? shape.in_channels : shape.out_channels)),
        result_channels_(shape.groups *
                         (pass == ConvPass::kForward ? shape.out_channels : shape.in_channels)),
        patches_(shape, pass, PatchOptions()),
        panels_(shape, pass, TapsOf(patches_), FindGemmBlocks<T>().panel_columns),
        grid_({.rows = patches_.blocks(),
               .columns = panels_.count(),
               .pixels = patches_.walk().pixels(),
               .row_cost = 0.1 * static_cast<double>(shape.groups)}) {
    int64_t deepest = 0;
    for (const Patches::Phase& phase : patches_.phases()) {
      tables_.push_back(TablesOf(phase));
      deepest = std::max<int64_t>(deepest, std::ssize(tables_.back().depths));
    }
    this->needs_ = grid_.needs();
    this->needs_.thread_scratch_bytes =
        (PatchRoom() + WholeLines<T>(deepest * panels_.WidthOf(0))) * kBytes;
  }

  Packing packing() const override {
    return {.elements = panels_.packed_elements(),
            .always = patches_.blocks() > 1 || patches_.phases().size() > 1,
            .may_narrow = true};
  }
  void Pack(const T* weights, T* packed, const Workers& workers) const override {
    panels_.Pack(weights, packed, workers);
  }

  void Run(const ConvCall<T>& call) const override {
    grid_.Run(call.workers, call.epilogue, [&](const Grid::Rectangle& block, std::byte* scratch) {
      RunBlock(call, block, scratch);
    });
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);

  // The offsets of one phase.
  struct Tables {
    int64_t channels;  // Taken at a time.
    std::vector<int64_t> depths;
    std::vector<int64_t> targets;
  };

  // Enough pixels to pay for reading the weights, and more if they have few channels.
  Patches::Options PatchOptions() const {
    return {.element_bytes = kBytes,
            .channels = source_channels_,
            .pixels = std::clamp<int64_t>((8 << 10) / result_channels_, 256, 1024),
            .patch_bytes = 2 * FindGemmBlocks<T>().block_elements * kBytes};
  }

  int64_t PatchRoom() const { return WholeLines<T>(patches_.patch_elements()); }

  Tables TablesOf(const Patches::Phase& phase) const {
    Tables tables = {.channels = EvenLength(panels_.channels(), kDepth / std::ssize(phase.taps))};
    for (int64_t channel = 0; channel < tables.channels; ++channel) {
      for (const int64_t offset : phase.tap_offsets) tables.depths.push_back(offset + channel);
    }
    for (const int64_t target : phase.targets) tables.targets.push_back(target * result_channels_);
    return tables;
  }

  void RunBlock(const ConvCall<T>& call, const Grid::Rectangle& block, std::byte* scratch) const {
    const Walk& walk = patches_.walk();
    const Patches::Index origin = patches_.Origin(block.rows.begin);
    const Interval positions = patches_.PositionsOf(block.rows);
    T* patch = reinterpret_cast<T*>(scratch);
    patches_.Fill(origin, call.first, source_channels_, source_channels_, patch);
    if (walk.leaves_gaps()) {
      walk.ForEachRun(positions, [&](Interval pixels) {
        ClearBlock(call.result, result_channels_, pixels, panels_.ColumnsOf(block.columns));
      });
    }
    Fetching fetching;
    if (call.epilogue != nullptr && walk.positions() == walk.pixels()) {
      const Interval columns = panels_.ColumnsOf(block.columns);
      fetching.AddOperands(*call.epilogue,
                           {positions.begin, positions.size(), columns.begin, columns.size()},
                           call.result + positions.begin * result_channels_ + columns.begin);
      fetching.SpreadOver(positions.size() * block.columns.size(), kMostRowLines);
    }
    for (int64_t panel = block.columns.begin; panel < block.columns.end; ++panel) {
      for (int64_t phase = 0; phase < std::ssize(tables_); ++phase) {
        MultiplyPanel(call, origin, panel, phase, patch, fetching);
      }
    }
    if (call.epilogue == nullptr) return;
    grid_.ForEachPart(*call.epilogue, block, [&](int64_t part, const Grid::Rectangle& done) {
      walk.ForEachRun(positions, [&](Interval pixels) {
        FinishInPieces(*call.epilogue, part, pixels, panels_.ColumnsOf(done.columns), scratch);
      });
    });
  }

  void MultiplyPanel(const ConvCall<T>& call, const Patches::Index& origin, int64_t panel,
                     int64_t phase, T* patch, Fetching& fetching) const {
    const Patches::Phase& walk = patches_.phases()[phase];
    const Tables& tables = tables_[phase];
    const Interval columns = panels_.ColumnsOf(panel);
    const int64_t rows = patches_.PixelCount(origin, walk);
    const T* group = patch + panels_.GroupOf(panel) * panels_.channels();
    T* result = call.result + patches_.FirstTarget(origin) * result_channels_ + columns.begin;
    for (int64_t first = 0; rows > 0 && first < panels_.channels(); first += tables.channels) {
      const Interval channels = {first, std::min(panels_.channels(), first + tables.channels)};
      loops_.multiply({.a = group + first,
                       .a_rows = walk.pixel_offsets.data(),
                       .a_depths = tables.depths.data(),
                       .b = panels_.Rows(call, panel, phase, channels, patch + PatchRoom()),
                       .c = result,
                       .c_rows = tables.targets.data(),
                       .rows = rows,
                       .columns = columns.size(),
                       .depth = channels.size() * std::ssize(walk.taps),
                       .accumulate = first > 0,
                       .fetching = &fetching});
    }
  }

  IndexedLoops<T> loops_ = FindIndexedLoops();
  int64_t source_channels_;
  int64_t result_channels_;
  Patches patches_;
  WeightPanels<T> panels_;
  Grid grid_;
  std::vector<Tables> tables_;
};

// Rows are (input channel, tap), columns the output channels, and the depth runs over pixels. A
// task sums one tile of a group's weights over one part of the blocks, and then transposes it.
template <typename T>
class DirectWeightGradient final : public Conv<T> {
 public:
  explicit DirectWeightGradient(const ConvShape& shape)
      : shape_(shape),
        channels_(EvenLength(shape.in_channels, kTileRows / shape.window.taps())),
        columns_(EvenLength(shape.out_channels, kTileColumns, blocks_.panel_columns)),
        patches_(shape, ConvPass::kForward,
                 {.element_bytes = kBytes,
                  .channels = channels_,
                  .pixels = shape.in_channels <= blocks_.lanes ? kDepth : kDepth / 2,
                  .patch_bytes = blocks_.block_elements * kBytes}),
        channel_pieces_(DivideRoundingUp(shape.in_channels, channels_)),
        column_pieces_(DivideRoundingUp(shape.out_channels, columns_)) {
    const Patches::Phase& walk = patches_.phases()[0];
    whole_rows_ = ListRows(channels_);
    last_rows_ = ListRows(shape.in_channels - (channel_pieces_ - 1) * channels_);
    const int64_t wanted_parts =
        std::max(AffordableParts(shape), DivideRoundingUp(kFewestTasks, tiles()));
    part_blocks_ = DivideRoundingUp(patches_.blocks(), wanted_parts);
    partials_ = {DivideRoundingUp(patches_.blocks(), part_blocks_), shape.weights()};
    const int64_t panel_room = std::ssize(walk.pixel_offsets) * blocks_.panel_columns;
    this->needs_ = {
        .scratch_bytes = partials_.scratch_bytes(),
        .thread_scratch_bytes = (PatchRoom() + SumRoom() + WholeLines<T>(panel_room)) * kBytes,
        .splits = tiles() * partials_.parts > 1};
  }

  void Run(const ConvCall<T>& call) const override {
    call.workers.For(tiles() * partials_.parts, [&](int64_t task, std::byte* scratch) {
      RunTask(call, task / tiles(), task % tiles(), reinterpret_cast<T*>(scratch));
    });
    partials_.AddUp(call);
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);
  // Copying x and dy then takes a few percent of the time, and the sums fit in the L2 cache.
  static constexpr int64_t kTileRows = 288;
  static constexpr int64_t kTileColumns = 128;
  static constexpr int64_t kFewestTasks = 8;  // Which keep a few threads evenly busy.

  // The offsets of a tile's rows.
  struct Rows {
    std::vector<int64_t> patch;
    std::vector<int64_t> sums;
  };

  int64_t tiles() const { return shape_.groups * channel_pieces_ * column_pieces_; }
  int64_t PatchRoom() const { return WholeLines<T>(patches_.patch_elements()); }
  int64_t SumRoom() const { return WholeLines<T>(std::ssize(whole_rows_.sums) * columns_); }

  // Rows go tap by tap, so that those of a register tile share a cache line.
  Rows ListRows(int64_t channels) const {
    const std::vector<int64_t>& taps = patches_.phases()[0].tap_offsets;
    Rows rows;
    for (int64_t tap = 0; tap < std::ssize(taps); ++tap) {
      for (int64_t channel = 0; channel < channels; ++channel) {
        rows.patch.push_back(taps[tap] + channel);
        rows.sums.push_back((channel * std::ssize(taps) + tap) * blocks_.panel_columns);
      }
    }
    return rows;
  }

  void RunTask(const ConvCall<T>& call, int64_t part, int64_t tile, T* patch) const {
    const int64_t group = tile / column_pieces_ / channel_pieces_;
    const Interval channels =
        Piece(shape_.in_channels, channels_, tile / column_pieces_ % channel_pieces_);
    const Interval columns = Piece(shape_.out_channels, columns_, tile % column_pieces_);
    const int64_t first_filter = group * shape_.out_channels + columns.begin;
    const int64_t dy_step = shape_.groups * shape_.out_channels;
    const int64_t taps = shape_.window.taps();
    const int64_t rows = channels.size() * taps;
    const int64_t width = blocks_.panel_columns;
    const Patches::Phase& walk = patches_.phases()[0];
    const Rows& offsets = channels.size() == channels_ ? whole_rows_ : last_rows_;
    T* sums = patch + PatchRoom();  // [panel][row][column]
    T* panel = sums + SumRoom();

    const Interval blocks = Piece(patches_.blocks(), part_blocks_, part);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) {
      const Patches::Index origin = patches_.Origin(block);
      patches_.Fill(origin, call.first + group * shape_.in_channels + channels.begin,
                    shape_.groups * shape_.in_channels, channels.size(), patch);
      const int64_t pixels = patches_.PixelCount(origin, walk);
      const T* dy = call.second + patches_.FirstTarget(origin) * dy_step + first_filter;
      for (int64_t j = 0; j < columns.size(); j += width) {
        const int64_t count = std::min(width, columns.size() - j);
        blocks_.pack({dy + j, {dy_step, 1}}, pixels, count, panel);
        loops_.multiply({.a = patch,
                         .a_rows = offsets.patch.data(),
                         .a_depths = walk.pixel_offsets.data(),
                         .b = panel,
                         .c = sums + j * rows,
                         .c_rows = offsets.sums.data(),
                         .rows = rows,
                         .columns = RoundUp(count, blocks_.lanes),
                         .depth = pixels,
                         .accumulate = block > blocks.begin});
      }
    }

    const int64_t filter = shape_.in_channels * taps;
    T* dw = partials_.Of(call, part) + first_filter * filter + channels.begin * taps;
    for (int64_t j = 0; j < columns.size(); j += width) {
      CopyMatrix<T>(copy_, dw + j * filter, {filter, 1}, {sums + j * rows, {1, width}},
                    std::min(width, columns.size() - j), rows);
    }
  }

  const GemmBlocks<T>& blocks_ = FindGemmBlocks<T>();
  IndexedLoops<T> loops_ = FindIndexedLoops();
  CopyLoop copy_ = FindCopyLoop(kBytes);
  ConvShape shape_;
  int64_t channels_;  // Of a tile.
  int64_t columns_;
  Patches patches_;
  int64_t channel_pieces_;
  int64_t column_pieces_;
  Rows whole_rows_;
  Rows last_rows_;
  int64_t part_blocks_ = 1;
  PartialWeights<T> partials_;
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeDirectConv(const ConvShape& shape, ConvPass pass) {
  if (pass == ConvPass::kWeightGradient) return std::make_unique<DirectWeightGradient<T>>(shape);
  return std::make_unique<DirectConv<T>>(shape, pass);
}

template std::unique_ptr<Conv<float>> MakeDirectConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakeDirectConv(const ConvShape&, ConvPass);

}  // namespace flatgrad::kernels
