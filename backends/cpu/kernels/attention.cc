// The forward pass: each tile of queries meets the keys block by block, with a running softmax.
#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cpu/kernels/attention_mask.h"

namespace flatgrad::kernels {
namespace {

using enum KeysAndValues::Form;
using enum Tiles::Zeros;

constexpr KeysAndValues::Form kForms[] = {kKeys, kValuesTransposed};

class ForwardPart {
 public:
  ForwardPart(const AttentionShape& shape, const AttentionLoops& loops, Room& room)
      : shape_(shape),
        loops_(loops),
        tiles_(loops, room),
        q_(room.TakeTile(shape.depth)),
        scores_(room.TakeTile(kBlockKeys)),
        y_(room.TakeTile(shape.value_depth)),
        rounded_q_(room.Take(tiles_.RoomFor(shape.depth))),
        rounded_scores_(room.Take(tiles_.RoomFor(kBlockKeys))),
        masks_(Mask::TakeRoom(room, kBlockKeys)) {}

  // `queries` are all or some of those of a `whole` tile, and `y` and `rows` start at the first of
  // them.
  void Run(const Head& head, const KeysAndValues& lefts, Interval whole, Interval queries, float* y,
           SoftmaxRow* rows, Errands& errands) const {
    const int64_t count = queries.size();
    tiles_.Load(head.q().From(queries.begin, 0), count, shape_.depth, q_);
    tiles_.Scale(q_, shape_.scale, shape_.depth, count);
    Tile tile = {lefts.Of(head, kKeys), lefts.Of(head, kValuesTransposed),
                 Mask(head, loops_, queries), tiles_.FromTile(q_, shape_.depth, count, rounded_q_),
                 errands};
    Fetch({y, shape_.y.matrix}, {0, count}, shape_.value_depth, errands);
    const Mask mask(head, loops_, whole);
    const Mask::Light light = mask.LightOf(mask.Unhidden({0, shape_.keys}));
    Attend(light.bright, tile);
    for (const Interval dark : {light.before, light.after}) {
      if (!tile.mask.Outshone(dark, light.ceiling, tile.softmax.max)) Attend(dark, tile);
    }
    if (!tile.started) std::fill_n(y_, shape_.value_depth * kTileWidth, 0.0F);
    float* factors = tile.softmax.sum;
    for (int64_t i = 0; i < count; ++i) {
      const SoftmaxRow row = FinishedSoftmax(shape_, tile.softmax.max[i], tile.softmax.sum[i]);
      factors[i] = row.factor;
      if (rows != nullptr) rows[i] = row;
    }
    loops_.scores->scale_columns(y_, factors, shape_.value_depth, count);
    tiles_.Store(y_, count, shape_.value_depth, y, shape_.y.matrix.row);
  }

 private:
  struct Tile {
    Left k;
    Left v;  // Transposed.
    Mask mask;
    Tiles::Right q;
    Errands& errands;
    RunningSoftmax softmax{q.columns};
    bool started = false;  // Whether y_ holds anything.
  };

  void Attend(Interval keys, Tile& tile) const {
    const int64_t length = EvenLength(keys.size(), kBlockKeys, 2);
    for (int64_t key = keys.begin; key < keys.end; key += length) {
      const int64_t end = std::min(keys.end, key + length);
      RunBlock({key, end}, std::min(length, keys.end - end), tile);
    }
  }

  // y' = y' * decay + v' exp(k q' - max), where `ahead` keys follow these.
  void RunBlock(Interval keys, int64_t ahead, Tile& tile) const {
    const int64_t count = keys.size();
    const int64_t columns = tile.q.columns;
    const int64_t width = shape_.value_depth;
    const Left v = tile.v.From(0, keys.begin);
    if (loops_.pairs == nullptr) Fetch(v.plain.Transposed(), {0, count}, width, tile.errands);
    tiles_.Multiply(tile.k.From(keys.begin, 0), tile.q, scores_, kTileWidth, count, false,
                    kMultiplied, &tile.errands);
    const bool careful = tile.mask.Apply(scores_, kTransposedTileSteps, keys, masks_) != nullptr &&
                         !shape_.fill && !tiles_.IsFinite(v.plain, width, count);
    Tiles::Right weights = {{scores_, kTileSteps}, {}, count, columns};
    const float* written = scores_;
    if (loops_.pairs == nullptr || careful) {
      loops_.scores->exponentiate_columns(scores_, count, columns, tile.softmax);
    } else {
      loops_.scores->exponentiate_to_pairs(scores_, count, columns, tile.softmax, rounded_scores_);
      written = rounded_scores_;
    }
    weights.panels = loops_.blocks->pack_edge({written, kTileSteps}, count, columns, nullptr);
    if (tile.started) loops_.scores->scale_columns(y_, tile.softmax.decay, width, columns);
    if (loops_.pairs == nullptr)
      Fetch(tile.k.plain, {keys.end, keys.end + ahead}, shape_.depth, tile.errands);
    tiles_.Multiply(v, weights, y_, kTileWidth, width, std::exchange(tile.started, true),
                    careful ? kOnTheRight : kMultiplied, &tile.errands);
  }

  const AttentionShape& shape_;
  const AttentionLoops& loops_;
  Tiles tiles_;
  float* q_;  // These three have a column for each query.
  float* scores_;
  float* y_;
  float* rounded_q_;
  float* rounded_scores_;
  float* masks_;
};

}  // namespace

Attention::Attention(AttentionShape shape)
    : shape_(std::move(shape)),
      loops_{&FindGemmBlocks<float>(), shape_.rounds ? FindPairBlocks() : nullptr,
             &FindScoreLoops(), FindCopyLoop(sizeof(float)), FindCopyLoop(1)} {}

Needs Attention::ForwardNeeds() const {
  return {.scratch_bytes = KeysAndValues(shape_, loops_, kForms).scratch_bytes(),
          .thread_scratch_bytes = ScratchOf<ForwardPart>(shape_, loops_),
          .splits = true,
          .outputs = 1};
}

void Attention::Forward(const AttentionOperands& operands, float* y, SoftmaxRow* softmax,
                        std::byte* scratch, const Workers& workers) const {
  const KeysAndValues lefts(shape_, loops_, kForms, scratch);
  lefts.Round(operands, workers);
  const Cut tiles = QueryTiles(shape_);
  const int64_t count = ElementCount(shape_.heads) * tiles.parts;
  // Halves of a tile give the bits of the whole, unless one might leave zeros out of a product.
  const bool hides = shape_.causal || (operands.seen != nullptr && !shape_.fill);
  const int64_t halves = workers.threads() > 1 && count < 2 * workers.threads() && !hides ? 2 : 1;
  const auto run = [&](int64_t begin, int64_t end, std::byte* own) {
    Room room(own);
    const ForwardPart part(shape_, loops_, room);
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t index = piece / halves;
      const Head head = {shape_, operands, index / tiles.parts};
      const Interval whole = tiles.Part(index % tiles.parts);
      const Interval half = Cut{whole.size(), tiles.unit, halves}.Part(piece % halves);
      if (half.size() == 0) continue;
      Errands errands;
      if (halves == 1 && shape_.queries >= kTileWidth && index + 1 < count) {
        const Head next = {shape_, operands, (index + 1) / tiles.parts};
        if (next.index != head.index && loops_.pairs == nullptr) {
          Fetch(next.k(), {0, std::min(shape_.keys, kBlockKeys)}, shape_.depth, errands);
        }
        Fetch(next.q(), tiles.Part((index + 1) % tiles.parts), shape_.depth, errands);
      }
      const int64_t first = whole.begin + half.begin;
      part.Run(head, lefts, whole, {first, first + half.size()},
               y + head.Start(shape_.y) + first * shape_.y.matrix.row,
               Offset(softmax, head.index * shape_.queries + first), errands);
    }
  };
  workers.ForRanges(count * halves, Grain(count * halves, shape_, /*backward=*/false), run);
}

}  // namespace flatgrad::kernels
