// 3x3 convolution and its gradients by Winograd's method (winograd_loops.h).
//
// Weights grow fourfold in the transform, so they are never kept that way: each task transforms a
// piece that fits in its cache, and multiplies all of its tiles by it.
//
// What the method cannot be trusted with is computed directly (winograd_direct.h), so a huge or
// non-finite pixel reaches only the results that depend on it, and exact zeros stay so. The forward
// pass and the input gradient judge their results. The weight gradient sums over tiles, and so
// judges them before they enter.
#include <functional>
#include <optional>

#include "backends/cpu/kernels/conv_grid.h"
#include "backends/cpu/kernels/conv_methods.h"
#include "backends/cpu/kernels/conv_weights.h"
#include "backends/cpu/kernels/copy.h"
#include "backends/cpu/kernels/winograd_direct.h"
#include "backends/cpu/kernels/winograd_loops.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kTaps = 9;

// The two sides of a pass: the images that windows read, and those that have one pixel per window.
struct Tiling {
  Tiling(const ConvShape& shape, ConvPass pass) {
    const auto& [depth, height, width] = shape.window.axes;
    source = {height.input, width.input, shape.in_channels, height.pad, width.pad};
    result = {height.output, width.output, shape.out_channels, 0, 0};
    if (pass == ConvPass::kInputGradient) {
      source = {height.output, width.output, shape.out_channels, 2 - height.pad, 2 - width.pad};
      result = {height.input, width.input, shape.in_channels, 0, 0};
    }
    source.tile_rows = result.tile_rows = DivideRoundingUp(result.height, kWinogradTile);
    source.tile_columns = result.tile_columns = DivideRoundingUp(result.width, kWinogradTile);
    tiles = shape.batch * depth.output * result.tile_rows * result.tile_columns;
  }

  // The pixels of the result above a row of tiles.
  int64_t PixelsBefore(int64_t tile_row) const {
    return (tile_row / result.tile_rows * result.height +
            tile_row % result.tile_rows * kWinogradTile) *
           result.width;
  }

  // Visits the runs of adjacent pixels of the result that some tiles cover.
  void ForEachRun(Interval some, absl::FunctionRef<void(Interval pixels)> visit) const {
    for (int64_t tile = some.begin; tile < some.end;) {
      const int64_t row = tile / result.tile_columns;
      const int64_t column = tile % result.tile_columns;
      if (column == 0 && some.end / result.tile_columns > row) {
        visit({PixelsBefore(row), PixelsBefore(some.end / result.tile_columns)});
        tile = some.end - some.end % result.tile_columns;
        continue;
      }
      const int64_t count = std::min(some.end - tile, result.tile_columns - column);
      const int64_t right = std::min(result.width, (column + count) * kWinogradTile);
      for (int64_t line = PixelsBefore(row); line < PixelsBefore(row + 1); line += result.width) {
        visit({line + column * kWinogradTile, line + right});
      }
      tile += count;
    }
  }

  TiledImages source;
  TiledImages result;
  int64_t tiles;
};

// Room for sets of planes, one set for each piece of the channels.
template <typename T>
struct PlaneSets {
  int64_t rows = 0;
  int64_t channels = 1;  // All of them.
  int64_t piece = 1;     // In whole vectors.

  int64_t plane_step() const { return OddLines<T>(rows * piece); }
  int64_t count() const { return DivideRoundingUp(channels, piece); }
  int64_t elements() const { return count() * kWinogradPlanes * plane_step(); }
  Interval ChannelsOf(int64_t set) const { return Piece(channels, piece, set); }
  Planes<T> At(T* room, int64_t set) const {
    return {room + set * kWinogradPlanes * plane_step(), plane_step(), piece};
  }

  // Transforms the first `some` of the channels at `pixels`.
  void Fill(typename WinogradLoops<T>::FromImages transform, const TiledImages& images,
            const T* pixels, Interval tiles, int64_t some, T* room) const {
    for (int64_t set = 0; set * piece < some; ++set) {
      transform(images, pixels + set * piece, tiles, Piece(some, piece, set).size(), At(room, set));
    }
  }

  void Clear(int64_t row, T* room) const {
    for (int64_t plane = 0; plane < count() * kWinogradPlanes; ++plane) {
      std::fill_n(room + plane * plane_step() + row * piece, piece, 0);
    }
  }
};

// Transforming a weight costs as much as multiplying it by 10 tiles, and more if it comes from far.
double WeightCost(const ConvShape& shape) { return shape.weights() > (256 << 10) ? 16 : 10; }
// So blocks are large. With these sizes a task's weights and sums take 360 KiB with AVX2 and 720
// KiB with AVX-512, and so stay in the L2 cache, while its inputs stream through.
constexpr int64_t kBlockTiles = 96;
constexpr int64_t kPieceChannels = 64;
constexpr int64_t kPanelVectors = 2;

// The grid has a row for each tile, and a column for each panel. A block transforms its own inputs,
// even if its neighbours have the same: passing planes between cores can cost half as much again.
template <typename T>
class WinogradConv final : public Conv<T> {
 public:
  WinogradConv(const ConvShape& shape, ConvPass pass)
      : flipped_(pass == ConvPass::kInputGradient),
        tiling_(shape, pass),
        panels_(shape, pass, {{0, 1, 2, 3, 4, 5, 6, 7, 8}}, kPanelVectors * gemm_.lanes),
        grid_({.rows = tiling_.tiles,
               .columns = panels_.count(),
               .block_rows = kBlockTiles,
               .pixels = tiling_.PixelsBefore(tiling_.tiles / tiling_.result.tile_columns),
               .row_cost = 0.5,
               .column_cost = WeightCost(shape)}) {
    const int64_t block_tiles = std::min(tiling_.tiles, kBlockTiles);
    const int64_t width = panels_.WidthOf(0);
    const int64_t piece = EvenLength(panels_.channels(), kPieceChannels, gemm_.lanes);
    inputs_ = {block_tiles, panels_.channels(), piece};
    weights_ = {piece, width, width};
    sums_ = {block_tiles, width, width};
    direct_.emplace(tiling_.source, tiling_.result, piece, width, flipped_);
    this->needs_ = grid_.needs();
    this->needs_.thread_scratch_bytes = (PanelRoom() + inputs_.elements()) * kBytes;
  }

  Packing packing() const override {
    return {.elements = panels_.packed_elements(),
            .always = tiling_.tiles > kBlockTiles,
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

  int64_t PanelRoom() const {
    return weights_.elements() + sums_.elements() +
           WholeLines<T>(weights_.rows * kTaps * weights_.piece);
  }

  void RunBlock(const ConvCall<T>& call, const Grid::Rectangle& block, std::byte* scratch) const {
    const Interval tiles = block.rows;
    T* room = reinterpret_cast<T*>(scratch);
    T* inputs = room + PanelRoom();
    inputs_.Fill(loops_.from_inputs, tiling_.source, call.first, tiles, panels_.channels(), inputs);
    for (int64_t panel = block.columns.begin; panel < block.columns.end; ++panel) {
      RunPanel(call, tiles, panel, inputs, room);
    }
    if (call.epilogue == nullptr) return;
    grid_.ForEachPart(*call.epilogue, block, [&](int64_t part, const Grid::Rectangle& done) {
      tiling_.ForEachRun(done.rows, [&](Interval pixels) {
        FinishInPieces(*call.epilogue, part, pixels, panels_.ColumnsOf(done.columns), scratch);
      });
    });
  }

  void RunPanel(const ConvCall<T>& call, Interval tiles, int64_t panel, T* inputs, T* room) const {
    const int64_t width = panels_.WidthOf(panel);
    const Planes<T> weights = {room, weights_.plane_step(), width};
    const Planes<T> sums = {room + weights_.elements(), sums_.plane_step(), width};
    T* packing_room = sums.data + sums_.elements();
    for (int64_t set = 0; set < inputs_.count(); ++set) {
      const Interval channels = inputs_.ChannelsOf(set);
      loops_.from_weights(panels_.Rows(call, panel, 0, channels, packing_room), channels.size(),
                          flipped_, weights);
      const bool is_last = set + 1 == inputs_.count();
      Fetching fetching;
      panels_.Fetch(call, (panel + (is_last ? 1 : 0)) % panels_.count(),
                    inputs_.ChannelsOf(is_last ? 0 : set + 1), fetching);
      fetching.SpreadOver(kWinogradPlanes, kPieceChannels);
      const Planes<T> left = inputs_.At(inputs, set);
      for (int64_t p = 0; p < kWinogradPlanes; ++p) {
        fetching.Step();
        gemm_.multiply({left.plane(p), {left.row_step, 1}},
                       gemm_.Packed(weights.plane(p), channels.size(), width), sums.plane(p), width,
                       tiles.size(), width, channels.size(), set > 0);
      }
    }
    const Interval columns = panels_.ColumnsOf(panel);
    TilePixels doubtful[kBlockTiles];
    loops_.to_outputs(tiling_.result, call.result + columns.begin, tiles, columns.size(), sums,
                      doubtful);
    if (std::none_of(doubtful, doubtful + tiles.size(), std::mem_fn(&TilePixels::any))) return;
    for (int64_t set = 0; set < inputs_.count(); ++set) {
      const Interval channels = inputs_.ChannelsOf(set);
      const T* rows = panels_.Rows(call, panel, 0, channels, packing_room);
      for (int64_t row = 0; row < tiles.size(); ++row) {
        if (doubtful[row].none()) continue;
        direct_->Convolve(tiles.begin + row, doubtful[row],
                          {call.first + channels.begin, channels.size()}, rows,
                          {call.result + columns.begin, columns.size()}, set > 0, room);
      }
    }
  }

  const GemmBlocks<T>& gemm_ = FindGemmBlocks<T>();
  WinogradLoops<T> loops_ = FindWinogradLoops();
  bool flipped_;
  Tiling tiling_;
  WeightPanels<T> panels_;
  Grid grid_;
  PlaneSets<T> inputs_;
  PlaneSets<T> weights_;
  PlaneSets<T> sums_;
  std::optional<DirectTiles<T>> direct_;  // It works in the room of the weights' planes.
};

// In each plane, dw = x' dy, summed over the tiles. They are taken in rounds, which bounds the
// scratch, and with small weights the rounds are cut into parts. The grid has a row for each vector
// of the input channels, and a column for each panel of the filters.
template <typename T>
class WinogradWeightGradient final : public Conv<T> {
 public:
  explicit WinogradWeightGradient(const ConvShape& shape)
      : tiling_(shape, ConvPass::kForward),
        channels_(shape.in_channels),
        filters_(shape.out_channels),
        partials_{1, shape.weights()} {
    if (shape.weights() * kBytes <= kSmallWeightBytes && tiling_.tiles >= 2 * kRoundTiles) {
      partials_.parts = std::min(kMostParts, tiling_.tiles / (2 * kRoundTiles) * 2);
    }
    rounds_ = DivideRoundingUp(
        tiling_.tiles, partials_.parts * (partials_.parts > 1 ? kRoundTiles : 2 * kRoundTiles));
    const int64_t tiles = DivideRoundingUp(tiling_.tiles, partials_.parts * rounds_);
    const int64_t lanes = gemm_.lanes;
    const int64_t width = std::min(RoundUp(filters_, lanes), kPanelVectors * lanes);
    // A piece of the input channels is whole vectors, and whole tiles of the product's rows.
    const int64_t piece = std::min(RoundUp(channels_, lanes), 3 * std::max<int64_t>(lanes, 8));
    inputs_ = {tiles, std::min(RoundUp(channels_, lanes), kBlockPieces * piece), piece};
    upstream_ = {tiles, width, width};
    sums_ = {piece, width, width};
    direct_.emplace(tiling_.source, tiling_.result, piece, width, /*flipped=*/false);
    grid_ = Grid({.rows = DivideRoundingUp(channels_, lanes),
                  .columns = DivideRoundingUp(filters_, width),
                  .layers = partials_.parts,
                  .block_rows = inputs_.channels / lanes,
                  .row_cost = 0.3,
                  .column_cost = 0.5});
    this->needs_ = {
        .scratch_bytes = partials_.scratch_bytes(),
        .thread_scratch_bytes = (PieceRoom() + inputs_.elements() + upstream_.elements()) * kBytes,
        .splits = grid_.needs().splits};
  }

  void Run(const ConvCall<T>& call) const override {
    grid_.Run(call.workers, nullptr, [&](const Grid::Rectangle& block, std::byte* scratch) {
      for (int64_t round = 0; round < rounds_; ++round)
        RunRound(call, block, round, reinterpret_cast<T*>(scratch));
    });
    partials_.AddUp(call);
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);

  static constexpr int64_t kRoundTiles = 64;
  static constexpr int64_t kBlockPieces = 3;  // Transforming dy for each block then takes 5%.
  static constexpr int64_t kMostParts = 64;
  static constexpr int64_t kSmallWeightBytes = 256 << 10;

  int64_t TapRoom() const { return WholeLines<T>(sums_.rows * kTaps * sums_.piece); }
  int64_t PieceRoom() const {
    return sums_.elements() + TapRoom() + WholeLines<T>(direct_->room_elements());
  }

  void RunRound(const ConvCall<T>& call, const Grid::Rectangle& block, int64_t round,
                T* room) const {
    const Interval tiles =
        Cut{tiling_.tiles, 1, partials_.parts * rounds_}.Part(block.layer * rounds_ + round);
    const Interval all = {block.rows.begin * gemm_.lanes,
                          std::min(channels_, block.rows.end * gemm_.lanes)};
    T* inputs = room + PieceRoom();
    T* upstream = inputs + inputs_.elements();
    bool uneven[2 * kRoundTiles] = {};
    const auto for_each_uneven = [&](const auto& visit) {
      for (int64_t row = 0; row < tiles.size(); ++row) {
        if (uneven[row]) visit(row);
      }
    };
    inputs_.Fill(loops_.from_inputs, tiling_.source, call.first + all.begin, tiles, all.size(),
                 inputs);
    loops_.flag_inputs(tiling_.source, call.first, tiles, uneven);
    loops_.flag_upstream(tiling_.result, call.second, tiles, uneven);
    for_each_uneven([&](int64_t row) { inputs_.Clear(row, inputs); });
    for (int64_t panel = block.columns.begin; panel < block.columns.end; ++panel) {
      const Interval filters = Piece(filters_, upstream_.piece, panel);
      upstream_.Fill(loops_.from_upstream, tiling_.result, call.second + filters.begin, tiles,
                     filters.size(), upstream);
      for_each_uneven([&](int64_t row) { upstream_.Clear(row, upstream); });
      for (int64_t set = 0, first = all.begin; first < all.end; ++set, first += inputs_.piece) {
        const Interval channels = {first, std::min(all.end, first + inputs_.piece)};
        T* taps = SumPiece(inputs_.At(inputs, set), upstream_.At(upstream, 0), tiles.size(),
                           channels.size(), room);
        for_each_uneven([&](int64_t row) {
          direct_->Correlate(tiles.begin + row, {call.first + channels.begin, channels.size()},
                             {call.second + filters.begin, filters.size()}, taps, taps + TapRoom());
        });
        StorePiece(taps, channels, filters, round > 0, partials_.Of(call, block.layer), room);
      }
    }
  }

  // Returns [channel][tap][column], in `room`.
  T* SumPiece(const Planes<T>& inputs, const Planes<T>& upstream, int64_t tiles, int64_t channels,
              T* room) const {
    const Planes<T> sums = sums_.At(room, 0);
    const int64_t width = sums.row_step;
    for (int64_t p = 0; p < kWinogradPlanes; ++p) {
      gemm_.multiply({inputs.plane(p), {1, inputs.row_step}},
                     gemm_.Packed(upstream.plane(p), tiles, width), sums.plane(p), width, channels,
                     width, tiles, false);
    }
    T* taps = room + sums_.elements();
    loops_.to_weights(taps, channels, sums);
    return taps;
  }

  // Transposes `taps` into the weights' own layout, by way of `room` if it is added to them.
  void StorePiece(const T* taps, Interval channels, Interval filters, bool accumulate, T* dw,
                  T* room) const {
    const int64_t filter_step = channels_ * kTaps;
    const int64_t length = channels.size() * kTaps;
    T* to = dw + filters.begin * filter_step + channels.begin * kTaps;
    CopyMatrix<T>(copy_, accumulate ? room : to, {accumulate ? length : filter_step, 1},
                  {taps, {1, sums_.piece}}, filters.size(), length);
    for (int64_t filter = 0; accumulate && filter < filters.size(); ++filter) {
      for (int64_t i = 0; i < length; ++i)
        to[filter * filter_step + i] += room[filter * length + i];
    }
  }

  const GemmBlocks<T>& gemm_ = FindGemmBlocks<T>();
  WinogradLoops<T> loops_ = FindWinogradLoops();
  CopyLoop copy_ = FindCopyLoop(kBytes);
  Tiling tiling_;
  int64_t channels_;
  int64_t filters_;
  PartialWeights<T> partials_;
  Grid grid_;
  int64_t rounds_ = 1;  // In each part.
  PlaneSets<T> inputs_;
  PlaneSets<T> upstream_;
  PlaneSets<T> sums_;
  std::optional<DirectTiles<T>> direct_;
};

}  // namespace

template <typename T>
std::unique_ptr<Conv<T>> MakeWinogradConv(const ConvShape& shape, ConvPass pass) {
  if (pass == ConvPass::kWeightGradient) return std::make_unique<WinogradWeightGradient<T>>(shape);
  return std::make_unique<WinogradConv<T>>(shape, pass);
}

template std::unique_ptr<Conv<float>> MakeWinogradConv(const ConvShape&, ConvPass);
template std::unique_ptr<Conv<double>> MakeWinogradConv(const ConvShape&, ConvPass);

}  // namespace flatgrad::kernels
