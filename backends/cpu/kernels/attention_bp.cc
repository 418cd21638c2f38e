// Attention's backward pass. With p = softmax(s) and y = p v:
//   dv = p' dy,  ds = p (dy v' - rowsum(dy y)),  dq = ds k,  dk = ds' q.
//
// A head is a grid of tiles of queries by blocks of keys. dq sums along the blocks and dk and dv
// along the tiles, both in order. So if heads are too few for the threads, the blocks are shared
// out among the stations of a pipeline, and each tile moves on by one station in each round. That
// gives the bits of one thread, and needs no partial sums.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_mask.h"

namespace flatgrad::kernels {
namespace {

using enum KeysAndValues::Form;

constexpr KeysAndValues::Form kForms[] = {kKeys, kValues, kKeysTransposed};

// Starting on a tile, or waiting for a round, takes about as long as this many keys do.
constexpr int64_t kStartKeys = 12;

Cut KeyBlocks(const AttentionShape& shape) {
  const int64_t blocks = DivideRoundingUp(shape.keys, kBlockKeys);
  return {shape.keys, 2, RoundUp(blocks, blocks > 4 ? 2 : 1)};  // Two stations get equal shares.
}

// The buffers of one head.
struct HeadGradients {
  Left k, v, k_transposed;
  Matrix<float> y;
  Matrix<float> upstream;
  const SoftmaxRow* softmax;
  AttentionGradients to;
};

class BackwardPart {
 public:
  BackwardPart(const AttentionShape& shape, const AttentionLoops& loops, Room& room)
      : shape_(shape),
        loops_(loops),
        tiles_(loops, room),
        q_(room.TakeTile(shape.depth)),
        dy_(room.TakeTile(shape.value_depth)),
        dq_(room.TakeTile(shape.depth)),
        p_(room.TakeTile(kBlockKeys)),
        ds_(room.TakeTile(kBlockKeys)),
        q_rows_(room.Take(loops.blocks->PackedElements(kTileWidth, shape.depth))),
        dy_rows_(room.Take(loops.blocks->PackedElements(kTileWidth, shape.value_depth))),
        rounded_q_(room.Take(tiles_.RoomFor(shape.depth))),
        rounded_dy_(room.Take(tiles_.RoomFor(shape.value_depth))),
        rounded_ds_(room.Take(tiles_.RoomFor(kBlockKeys))),
        masks_(Mask::TakeRoom(room, kBlockKeys)) {}

  // A piece of the grid, after the earlier tiles of its blocks and the earlier blocks of its tiles.
  void Run(const Head& head, const HeadGradients& at, Interval tiles, Interval blocks,
           Errands& errands) const {
    const Cut cut = KeyBlocks(shape_);
    const Interval keys = {cut.Begin(blocks.begin), cut.Begin(blocks.end)};
    for (int64_t index = tiles.begin; index < tiles.end; ++index) {
      const Interval queries = QueryTiles(shape_).Part(index);
      ZeroRows(Offset(at.to.d_bias, keys.begin), shape_.keys, queries, keys.size());
      if (index + 1 < tiles.end) FetchTile(head, at, index + 1, errands);
      Tile tile = {head, at, errands, queries, Mask(head, loops_, queries)};
      for (int64_t i = 0; i < RoundUp(queries.size(), 16); ++i) {
        const SoftmaxRow row = i < queries.size() ? at.softmax[queries.begin + i] : SoftmaxRow{};
        tile.terms.shift[i] = row.shift;
        tile.terms.factor[i] = row.factor;
      }
      bool started = false;
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        const Interval all = cut.Part(block);
        const Interval needed = Needed(tile, all);
        if (index == 0) ZeroKeysOutside(needed, all, shape_, at.to);
        if (needed.size() == 0) continue;
        const bool starts = !std::exchange(started, true);
        if (starts) Start(tile, blocks.begin == 0);
        RunBlock(tile, needed, /*adds_to_dq=*/!starts || blocks.begin > 0);
      }
      const int64_t step = shape_.dq.matrix.row;
      if (started && at.to.dq != nullptr) {
        tiles_.Store(dq_, queries.size(), shape_.depth, at.to.dq + queries.begin * step, step);
      } else if (blocks.begin == 0) {
        ZeroRows(at.to.dq, step, queries, shape_.depth);
      }
    }
  }

  // What Run needs first of a whole head.
  void FetchHead(const Head& head, const HeadGradients& at, Errands& errands) const {
    const Interval keys = {0, std::min(shape_.keys, 2 * kBlockKeys)};
    Fetch({at.to.dk, shape_.dk.matrix}, keys, shape_.depth, errands);
    Fetch({at.to.dv, shape_.dv.matrix}, keys, shape_.value_depth, errands);
    if (loops_.pairs == nullptr) {
      Fetch(at.k.plain, keys, shape_.depth, errands);
      Fetch(at.v.plain, keys, shape_.value_depth, errands);
    }
    FetchTile(head, at, 0, errands);
  }

 private:
  struct Tile {
    const Head& head;
    const HeadGradients& at;
    Errands& errands;
    Interval queries;
    Mask mask;
    QueryTerms terms;
    Tiles::Right q, dy;            // With a column for each query,
    Tiles::Right q_rows, dy_rows;  // and with a row.
  };

  void FetchTile(const Head& head, const HeadGradients& at, int64_t tile, Errands& errands) const {
    const Interval queries = QueryTiles(shape_).Part(tile);
    Fetch({at.to.dq, shape_.dq.matrix}, queries, shape_.depth, errands);
    Fetch(at.y, queries, shape_.value_depth, errands);
    Fetch(at.upstream, queries, shape_.value_depth, errands);
    Fetch(head.q(), queries, shape_.depth, errands);
  }

  static Interval Needed(const Tile& tile, Interval keys) {
    const auto [before, bright, after, ceiling] = tile.mask.LightOf(tile.mask.Unhidden(keys));
    return {tile.mask.Outshone(before, ceiling, tile.terms.shift) ? bright.begin : before.begin,
            tile.mask.Outshone(after, ceiling, tile.terms.shift) ? bright.end : after.end};
  }

  void Start(Tile& tile, bool first) const {
    const int64_t count = tile.queries.size();
    const int64_t depth = shape_.depth;
    const int64_t width = shape_.value_depth;
    const Matrix<float> q = tile.head.q().From(tile.queries.begin, 0);
    const Matrix<float> dy = tile.at.upstream.From(tile.queries.begin, 0);
    tile.q_rows = tiles_.Pack(q, count, depth, q_rows_);
    tile.dy_rows = tiles_.Pack(dy, count, width, dy_rows_);
    tiles_.Load(q, count, depth, q_);
    tiles_.Scale(q_, shape_.scale, depth, count);
    tiles_.Load(dy, count, width, dy_);
    tile.q = tiles_.FromTile(q_, depth, count, rounded_q_);
    tile.dy = tiles_.FromTile(dy_, width, count, rounded_dy_);
    loops_.scores->dot_rows(dy, tile.at.y.From(tile.queries.begin, 0), count, width,
                            tile.terms.delta);
    if (!first && tile.at.to.dq != nullptr) {
      const Matrix<float> so_far = {tile.at.to.dq, shape_.dq.matrix};
      tiles_.Load(so_far.From(tile.queries.begin, 0), count, depth, dq_);
    }
  }

  void RunBlock(const Tile& tile, Interval keys, bool adds_to_dq) const {
    using enum Tiles::Zeros;
    const ScoreLoops& loops = *loops_.scores;
    const AttentionGradients& to = tile.at.to;
    const int64_t count = keys.size();
    const int64_t columns = tile.queries.size();
    const Left k = tile.at.k.From(keys.begin, 0);
    tiles_.Multiply(k, tile.q, p_, kTileWidth, count, false, kMultiplied, &tile.errands);
    tiles_.Multiply(tile.at.v.From(keys.begin, 0), tile.dy, ds_, kTileWidth, count, false,
                    kMultiplied, &tile.errands);
    const uint8_t* seen = tile.mask.Apply(p_, kTransposedTileSteps, keys, masks_);
    const bool hides = seen != nullptr && !shape_.fill;
    loops.differentiate(p_, ds_, count, columns, tile.terms,
                        to.d_bias != nullptr ? 1 : shape_.scale);
    if (hides) {
      loops.replace_unseen(p_, seen, 0, count, columns);
      loops.replace_unseen(ds_, seen, 0, count, columns);
    }
    if (to.d_bias != nullptr) {
      tiles_.Store(ds_, columns, count, to.d_bias + tile.queries.begin * shape_.keys + keys.begin,
                   shape_.keys);
      tiles_.Scale(ds_, shape_.scale, count, columns);
    }
    if (seen != nullptr && !hides) loops.replace_unseen(ds_, seen, 0, count, columns);

    const auto add_to_keys = [&](const float* weights, const Tiles::Right& rows, float* sums,
                                 int64_t step) {
      if (sums == nullptr) return;
      const bool careful = hides && !tiles_.IsFinite(rows.plain, rows.depth, rows.columns);
      tiles_.Multiply({{weights, kTileSteps}}, rows, sums + keys.begin * step, step, count,
                      tile.queries.begin > 0, careful ? kOnTheLeft : kMultiplied);
    };
    add_to_keys(p_, tile.dy_rows, to.dv, shape_.dv.matrix.row);
    add_to_keys(ds_, tile.q_rows, to.dk, shape_.dk.matrix.row);
    if (to.dq == nullptr) return;
    tiles_.Multiply(
        tile.at.k_transposed.From(0, keys.begin), tiles_.FromTile(ds_, count, columns, rounded_ds_),
        dq_, kTileWidth, shape_.depth, adds_to_dq,
        hides && !tiles_.IsFinite(k.plain, count, shape_.depth) ? kOnTheRight : kMultiplied);
  }

  const AttentionShape& shape_;
  const AttentionLoops& loops_;
  Tiles tiles_;
  float* q_;  // These five have a column for each query.
  float* dy_;
  float* dq_;
  float* p_;
  float* ds_;
  float* q_rows_;
  float* dy_rows_;
  float* rounded_q_;
  float* rounded_dy_;
  float* rounded_ds_;
  float* masks_;
};

// With how many stations the pass finishes soonest.
int64_t BestStations(const AttentionShape& shape, int threads) {
  const int64_t heads = ElementCount(shape.heads);
  const int64_t tiles = QueryTiles(shape).parts;
  const int64_t blocks = KeyBlocks(shape).parts;
  int64_t best = 1;
  int64_t least = DivideRoundingUp(heads, threads) * tiles * (shape.keys + kStartKeys);
  for (int64_t stations = 2; stations <= std::min<int64_t>(blocks, threads); ++stations) {
    const int64_t keys = DivideRoundingUp(blocks, stations) * shape.keys / blocks + kStartKeys;
    const auto round = [&](int64_t busy) {
      return DivideRoundingUp(heads * busy, threads) * keys + kStartKeys;
    };
    const int64_t most = std::min(tiles, stations);
    int64_t time = (std::max(tiles, stations) - most + 1) * round(most);
    for (int64_t busy = 1; busy < most; ++busy) time += 2 * round(busy);
    if (time >= least) continue;
    least = time;
    best = stations;
  }
  return best;
}

}  // namespace

Needs Attention::BackwardNeeds() const {
  return {.scratch_bytes = KeysAndValues(shape_, loops_, kForms).scratch_bytes(),
          .thread_scratch_bytes = ScratchOf<BackwardPart>(shape_, loops_),
          .splits = true};
}

void Attention::Backward(const AttentionOperands& operands, const float* y,
                         const SoftmaxRow* softmax, const float* upstream,
                         const AttentionGradients& gradients, std::byte* scratch,
                         const Workers& workers) const {
  const KeysAndValues lefts(shape_, loops_, kForms, scratch);
  lefts.Round(operands, workers);
  const int64_t heads = ElementCount(shape_.heads);
  const Cut blocks = {KeyBlocks(shape_).parts, 1, BestStations(shape_, workers.threads())};
  const int64_t tile_count = QueryTiles(shape_).parts;
  const Cut tiles = {tile_count, 1, blocks.parts == 1 ? 1 : tile_count};
  const int64_t grain = Grain(heads * tiles.parts * blocks.parts, shape_, /*backward=*/true);
  const auto buffers_of = [&](const Head& head) {
    return HeadGradients{lefts.Of(head, kKeys),
                         lefts.Of(head, kValues),
                         lefts.Of(head, kKeysTransposed),
                         head.Of(y, shape_.y),
                         head.Of(upstream, shape_.upstream),
                         softmax + head.index * shape_.queries,
                         head.Of(gradients)};
  };
  for (int64_t round = 0; round < tiles.parts + blocks.parts - 1; ++round) {
    const Interval busy = {std::max<int64_t>(0, round - tiles.parts + 1),
                           std::min(blocks.parts, round + 1)};
    const auto run = [&](int64_t begin, int64_t end, std::byte* own) {
      Room room(own);
      const BackwardPart part(shape_, loops_, room);
      for (int64_t index = begin; index < end; ++index) {
        const Head head = {shape_, operands, index / busy.size()};
        const int64_t station = busy.begin + index % busy.size();
        Errands errands;
        if (blocks.parts == 1 && shape_.queries >= kTileWidth && head.index + 1 < heads) {
          const Head next = {shape_, operands, head.index + 1};
          part.FetchHead(next, buffers_of(next), errands);
        }
        part.Run(head, buffers_of(head), tiles.Part(round - station), blocks.Part(station),
                 errands);
      }
    };
    workers.ForRanges(heads * busy.size(), grain, run);
  }
}

}  // namespace flatgrad::kernels
