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

  // Transforms `some` tiles, out of those that start at tile `first`.
  void Fill(typename WinogradLoops<T>::FromImages transform, const TiledImages& images,
            const T* pixels, int64_t first, Interval some, T* room) const {
    for (int64_t set = 0; set < count(); ++set) {
      transform(images, pixels + set * piece, {first + some.begin, first + some.end},
                ChannelsOf(set).size(), At(room, set).From(some.begin));
    }
  }

  void Clear(int64_t row, T* room) const {
    for (int64_t plane = 0; plane < count() * kWinogradPlanes; ++plane) {
      std::fill_n(room + plane * plane_step() + row * piece, piece, 0);
    }
  }
};

// Tiles that one task transforms where the threads share the planes.
constexpr int64_t kSharedTiles = 2;
// Fetching and transforming a weight costs as much as multiplying it by so many tiles.
constexpr double kWeightTiles = 10;
// So blocks are large. With these
// sizes a task's weights and sums take 360 KiB with AVX2 and 720 KiB with AVX-512, and so stay in
// the L2 cache, while its inputs stream through.
constexpr int64_t kBlockTiles = 96;
constexpr int64_t kPieceChannels = 64;
constexpr int64_t kPanelVectors = 2;

// With many tiles, a task takes a block of them from the input to the result. With few, the threads
// first transform all of them together, and then a task takes some of the result's channels.
// The grid has a row for each tile, and a column for each panel.
template <typename T>
class WinogradConv final : public Conv<T> {
 public:
  WinogradConv(const ConvShape& shape, ConvPass pass)
      : flipped_(pass == ConvPass::kInputGradient),
        tiling_(shape, pass),
        panels_(shape, pass, {{0, 1, 2, 3, 4, 5, 6, 7, 8}}, kPanelVectors * gemm_.lanes),
        shared_(tiling_.tiles < 2 * kBlockTiles),
        grid_({.rows = tiling_.tiles,
               .columns = panels_.count(),
               .block_rows = kBlockTiles,
               .pixels = tiling_.PixelsBefore(tiling_.tiles / tiling_.result.tile_columns),
               .row_cost = shared_ ? 0.1 : 0.5,
               .column_cost = kWeightTiles}) {
    const int64_t block_tiles = std::min(tiling_.tiles, kBlockTiles);
    const int64_t width = panels_.WidthOf(0);
    const int64_t piece = EvenLength(panels_.channels(), kPieceChannels, gemm_.lanes);
    inputs_ = {shared_ ? tiling_.tiles : block_tiles, panels_.channels(), piece};
    weights_ = {piece, width, width};
    sums_ = {block_tiles, width, width};
    direct_.emplace(tiling_.source, tiling_.result, piece, width, flipped_);
    this->needs_ = grid_.needs();
    this->needs_.scratch_bytes = shared_ ? inputs_.elements() * kBytes : 0;
    this->needs_.thread_scratch_bytes = (PanelRoom() + (shared_ ? 0 : inputs_.elements())) * kBytes;
  }

  Packing packing() const override {
    return {.elements = panels_.packed_elements(), .always = tiling_.tiles > kBlockTiles};
  }
  void Pack(const T* weights, T* packed, const Workers& workers) const override {
    panels_.Pack(weights, packed, workers);
  }

  void Run(const ConvCall<T>& call) const override {
    if (shared_) {
      call.workers.ForRanges(tiling_.tiles, kSharedTiles,
                             [&](int64_t begin, int64_t end, std::byte*) {
                               inputs_.Fill(loops_.from_inputs, tiling_.source, call.first, 0,
                                            {begin, end}, reinterpret_cast<T*>(call.scratch));
                             });
    }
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
    T* inputs = shared_ ? reinterpret_cast<T*>(call.scratch) + tiles.begin * inputs_.piece
                        : room + PanelRoom();
    if (!shared_) {
      inputs_.Fill(loops_.from_inputs, tiling_.source, call.first, tiles.begin, {0, tiles.size()},
                   inputs);
    }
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
      const Ahead ahead = panels_.Source(call, (panel + (is_last ? 1 : 0)) % panels_.count(),
                                         inputs_.ChannelsOf(is_last ? 0 : set + 1));
      const Planes<T> left = inputs_.At(inputs, set);
      for (int64_t p = 0; p < kWinogradPlanes; ++p) {
        ahead.Fetch(p, kWinogradPlanes);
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
  bool shared_;
  Grid grid_;
  PlaneSets<T> inputs_;
  PlaneSets<T> weights_;
  PlaneSets<T> sums_;
  std::optional<DirectTiles<T>> direct_;  // It works in the room of the weights' planes.
};

// In each plane, dw = x' dy, summed over the tiles. They are taken in rounds, which bounds the
// scratch. With small weights, each task has rounds and a partial result of its own. Otherwise the
// threads share every round, and a task takes a piece of the weights.
template <typename T>
class WinogradWeightGradient final : public Conv<T> {
 public:
  explicit WinogradWeightGradient(const ConvShape& shape)
      : tiling_(shape, ConvPass::kForward), partials_{1, shape.weights()} {
    if (shape.weights() * kBytes <= kSmallWeightBytes && tiling_.tiles >= 2 * kRoundTiles) {
      partials_.parts = std::min(kMostParts, tiling_.tiles / (2 * kRoundTiles) * 2);
    }
    rounds_ = DivideRoundingUp(
        tiling_.tiles, partials_.parts * (partials_.parts > 1 ? kRoundTiles : 2 * kRoundTiles));
    const int64_t tiles = DivideRoundingUp(tiling_.tiles, partials_.parts * rounds_);
    const int64_t width =
        std::min<int64_t>(RoundUp(shape.out_channels, gemm_.lanes), kPanelVectors * gemm_.lanes);
    // A piece of the input channels is whole vectors, and whole tiles of the product's rows.
    inputs_ = {
        tiles, shape.in_channels,
        std::min(RoundUp(shape.in_channels, gemm_.lanes), 3 * int64_t{std::max(gemm_.lanes, 8)})};
    upstream_ = {tiles, shape.out_channels, width};
    sums_ = {inputs_.piece, width, width};
    direct_.emplace(tiling_.source, tiling_.result, inputs_.piece, width, /*flipped=*/false);
    const int64_t planes = (inputs_.elements() + upstream_.elements()) * kBytes;
    const bool shared = partials_.parts == 1;
    this->needs_ = {.scratch_bytes = shared ? planes : partials_.scratch_bytes(),
                    .thread_scratch_bytes = PieceRoom() * kBytes + (shared ? 0 : planes),
                    .splits = true};
  }

  void Run(const ConvCall<T>& call) const override {
    if (partials_.parts == 1)
      return RunPart(call, 0, reinterpret_cast<T*>(call.scratch), call.workers);
    call.workers.For(partials_.parts, [&](int64_t part, std::byte* scratch) {
      RunPart(call, part, reinterpret_cast<T*>(scratch) + PieceRoom(),
              call.workers.Serial(scratch));
    });
    partials_.AddUp(call);
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);

  static constexpr int64_t kRoundTiles = 64;
  static constexpr int64_t kMostParts = 64;
  static constexpr int64_t kSmallWeightBytes = 256 << 10;

  int64_t TapRoom() const { return WholeLines<T>(sums_.rows * kTaps * sums_.piece); }
  int64_t PieceRoom() const {
    return sums_.elements() + TapRoom() + WholeLines<T>(direct_->room_elements());
  }

  void RunPart(const ConvCall<T>& call, int64_t part, T* inputs, const Workers& workers) const {
    T* upstream = inputs + inputs_.elements();
    const int64_t all_rounds = partials_.parts * rounds_;
    for (int64_t round = part * rounds_; round < (part + 1) * rounds_; ++round) {
      const int64_t first = tiling_.tiles * round / all_rounds;
      const int64_t tiles = tiling_.tiles * (round + 1) / all_rounds - first;
      bool uneven[2 * kRoundTiles] = {};
      workers.ForRanges(tiles, kSharedTiles, [&](int64_t begin, int64_t end, std::byte*) {
        inputs_.Fill(loops_.from_inputs, tiling_.source, call.first, first, {begin, end}, inputs);
        upstream_.Fill(loops_.from_upstream, tiling_.result, call.second, first, {begin, end},
                       upstream);
        loops_.flag_inputs(tiling_.source, call.first, {first + begin, first + end},
                           uneven + begin);
        loops_.flag_upstream(tiling_.result, call.second, {first + begin, first + end},
                             uneven + begin);
        for (int64_t row = begin; row < end; ++row) {
          if (!uneven[row]) continue;
          inputs_.Clear(row, inputs);
          upstream_.Clear(row, upstream);
        }
      });
      // With threads to spare, a task takes one vector of a set's channels.
      const bool many = workers.threads() > inputs_.count() * upstream_.count() / 2;
      const int64_t length = many ? gemm_.lanes : inputs_.piece;
      const int64_t pieces = DivideRoundingUp(inputs_.channels, length);
      workers.For(pieces * upstream_.count(), [&](int64_t task, std::byte* scratch) {
        const int64_t panel = task / pieces;
        const Interval channels = Piece(inputs_.channels, length, task % pieces);
        T* taps = SumPiece(
            inputs_.At(inputs + channels.begin % inputs_.piece, channels.begin / inputs_.piece),
            upstream_.At(upstream, panel), tiles, channels.size(), reinterpret_cast<T*>(scratch));
        const Interval filters = upstream_.ChannelsOf(panel);
        for (int64_t row = 0; row < tiles; ++row) {
          if (!uneven[row]) continue;
          direct_->Correlate(first + row, {call.first + channels.begin, channels.size()},
                             {call.second + filters.begin, filters.size()}, taps, taps + TapRoom());
        }
        StorePiece(taps, channels, filters, round > part * rounds_, partials_.Of(call, part),
                   reinterpret_cast<T*>(scratch));
      });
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
    const int64_t filter_step = inputs_.channels * kTaps;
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
  PartialWeights<T> partials_;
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
