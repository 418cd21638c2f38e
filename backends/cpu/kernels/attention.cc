#include "backends/cpu/kernels/attention.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backends/cpu/kernels/attention_scores.h"
#include "backends/cpu/kernels/pieces.h"
#include "ops/primitives/attention.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kMaxPartQueries = 384;  // They share one packing of the keys and values.
constexpr int64_t kForwardQueries = 24;   // In a tile, which then stays in the L1 cache.
constexpr int64_t kBackwardKeys = 128;    // In a tile; two tiles and five packed blocks stay in L2.
constexpr int64_t kFewQueries = 4;        // So few that packing for them does not pay.
constexpr int64_t kEnoughParts = 8;
constexpr double kMinPartFlops = 500'000;  // About 10 us.

// An odd number of cache lines, so that a tile's columns spread over all the cache's sets.
int64_t TileRowStep(int64_t keys) { return RoundUp(keys, 16) | 16; }

// Hands out aligned pieces of a thread's scratch, or with none only adds up their sizes.
class Room {
 public:
  explicit Room(std::byte* scratch) : scratch_(reinterpret_cast<float*>(scratch)) {}

  float* Take(int64_t rows, int64_t columns) {
    const int64_t offset = std::exchange(used_, used_ + rows * RoundUp(columns, 16));
    return scratch_ == nullptr ? nullptr : scratch_ + offset;
  }
  int64_t used_bytes() const { return used_ * int64_t{sizeof(float)}; }

 private:
  float* scratch_;
  int64_t used_ = 0;
};

// One head's operands, and what both passes do with them.
class Head {
 public:
  Head(const AttentionShape& shape, const AttentionOperands& operands, int64_t index)
      : shape_(shape), operands_(operands), index_(index) {}

  int64_t index() const { return index_; }

  int64_t Offset(const HeadSteps& steps) const {
    int64_t offset = 0;
    int64_t rest = index_;
    for (size_t axis = shape_.heads.size(); axis-- > 0; rest /= shape_.heads[axis]) {
      offset += rest % shape_.heads[axis] * steps.heads[axis];
    }
    return offset;
  }
  Matrix<float> Of(const float* data, const HeadSteps& steps) const {
    return {data + Offset(steps), steps.matrix};
  }
  Matrix<float> q() const { return Of(operands_.q, shape_.q); }
  Matrix<float> k() const { return Of(operands_.k, shape_.k); }
  Matrix<float> v() const { return Of(operands_.v, shape_.v); }

  ScoreTile Tile(float* scores, int64_t row_step, int64_t query, int64_t queries, int64_t key,
                 int64_t keys) const {
    ScoreTile tile = {scores,
                      row_step,
                      queries,
                      keys,
                      shape_.causal ? query - key : keys,
                      shape_.scale,
                      shape_.mask_kind,
                      nullptr,
                      shape_.mask.matrix};
    if (shape_.mask_kind != MaskKind::kNone) {
      const int64_t corner =
          Offset(shape_.mask) + query * tile.mask_steps.row + key * tile.mask_steps.column;
      tile.mask = operands_.mask + corner * (shape_.mask_kind == MaskKind::kBool ? 1 : 4);
    }
    return tile;
  }

 private:
  const AttentionShape& shape_;
  const AttentionOperands& operands_;
  int64_t index_;
};

void ZeroRows(float* matrix, int64_t row_step, int64_t begin, int64_t end, int64_t width) {
  for (int64_t row = begin; matrix != nullptr && row < end; ++row) {
    std::fill_n(matrix + row * row_step, width, 0.0F);
  }
}

// Both passes must get the same bits for a score: one rounding of a score of 1e7 is a factor of e.
bool ScoresAreDots(const AttentionShape& shape) {
  return shape.queries <= kFewQueries && shape.q.matrix.column == 1 && shape.k.matrix.column == 1;
}

// The product of a tile of weights with rows of an operand.
using Weigh = decltype(GemmBlocks<float>::multiply);

// A hidden key has a weight of 0, but 0 times an infinity is NaN. So a part that hides keys, and
// whose results are not finite, runs again with this slower product, which leaves zeros out.
void WeighWithoutZeros(const Matrix<float>& weights, const Panels<float>& right, float* to,
                       int64_t to_step, int64_t rows, int64_t columns, int64_t depth,
                       bool accumulate) {
  const Weigh multiply = FindGemmBlocks<float>().multiply;
  if (!accumulate) ZeroRows(to, to_step, 0, rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t begin = 0, end = 0; begin < depth; begin = ++end) {
      while (end < depth && *weights.From(row, end).data != 0) ++end;
      if (end == begin) continue;
      multiply(weights.From(row, begin), right.From(begin, 0), to + row * to_step, to_step, 1,
               columns, end - begin, true);
    }
  }
}

bool HidesKeys(const AttentionShape& shape) {
  return shape.causal || shape.mask_kind == MaskKind::kBool;
}

class ForwardPart {
 public:
  ForwardPart(const AttentionShape& shape, const GemmBlocks<float>& blocks, const ScoreLoops& loops,
              Room& room)
      : shape_(shape),
        blocks_(blocks),
        loops_(loops),
        block_keys_(EvenLength(shape.keys, kMaxTileKeys, 64)),
        scores_(room.Take(kForwardQueries + blocks.tile_rows, TileRowStep(block_keys_))),
        packed_keys_(room.Take(shape.depth, std::min(block_keys_, shape.keys))),
        packed_values_(room.Take(std::min(block_keys_, shape.keys), shape.value_depth)) {}

  // `y` and `softmax` are those of the head.
  void Run(const Head& head, int64_t begin, int64_t end, float* y, SoftmaxRow* softmax) const {
    Attend(blocks_.multiply, head, begin, end, y, softmax);
    const int64_t step = shape_.y.matrix.row;
    if (HidesKeys(shape_) &&
        !loops_.all_finite(y + begin * step, step, end - begin, shape_.value_depth)) {
      Attend(WeighWithoutZeros, head, begin, end, y, softmax);
    }
  }

 private:
  void Attend(Weigh weigh, const Head& head, int64_t begin, int64_t end, float* y,
              SoftmaxRow* softmax) const {
    RunningSoftmax running[kMaxPartQueries];
    const int64_t seen = shape_.causal ? std::min(shape_.keys, end) : shape_.keys;
    for (int64_t key = 0; key < seen; key += block_keys_) {
      // Queries before a block's first key see none of it.
      const int64_t first = shape_.causal ? std::max(begin, key) : begin;
      RunBlock(weigh, head, first, end, key, std::min(block_keys_, seen - key), y,
               running + (first - begin));
    }
    for (int64_t query = begin; query < end; ++query) {
      const auto [max, sum] = running[query - begin];
      const float factor = sum == 0 && shape_.mask_kind != MaskKind::kNone ? 0 : 1 / sum;
      loops_.scale_row(y + query * shape_.y.matrix.row, shape_.value_depth, factor);
      if (softmax == nullptr) continue;
      softmax[query] = {max == -std::numeric_limits<float>::infinity() ? 0 : max, factor};
    }
  }

  void RunBlock(Weigh weigh, const Head& head, int64_t begin, int64_t end, int64_t key,
                int64_t keys, float* y, RunningSoftmax* running) const {
    const Matrix<float> q = head.q();
    const Matrix<float> k = head.k().From(key, 0);
    const Matrix<float> v = head.v().From(key, 0);
    const bool few = shape_.queries <= kFewQueries;
    const bool dots = ScoresAreDots(shape_);
    const Panels<float> right =
        dots ? Panels<float>{} : blocks_.pack(k.Transposed(), shape_.depth, keys, packed_keys_);
    const Panels<float> values = (few && v.steps.column == 1 ? blocks_.pack_edge : blocks_.pack)(
        v, keys, shape_.value_depth, packed_values_);
    const int64_t step = TileRowStep(block_keys_);
    const int64_t y_step = shape_.y.matrix.row;
    for (int64_t query = begin, count = 0; query < end; query += count) {
      count = end - query < kForwardQueries + blocks_.tile_rows ? end - query : kForwardQueries;
      const int64_t visible = shape_.causal ? std::min(keys, query + count - key) : keys;
      if (dots) {
        blocks_.dots(q.From(query, 0), k, scores_, {step, 1}, count, visible, shape_.depth, false);
      } else {
        blocks_.multiply(q.From(query, 0), right, scores_, step, count,
                         std::min(keys, RoundUp(visible, blocks_.panel_columns)), shape_.depth,
                         false);
      }
      loops_.exponentiate(head.Tile(scores_, step, query, count, key, visible),
                          running + (query - begin), key == 0, y + query * y_step, y_step,
                          shape_.value_depth);
      weigh({scores_, {step, 1}}, values, y + query * y_step, y_step, count, shape_.value_depth,
            visible, key > 0);
    }
  }

  const AttentionShape& shape_;
  const GemmBlocks<float>& blocks_;
  const ScoreLoops& loops_;
  int64_t block_keys_;
  float* scores_;
  float* packed_keys_;
  float* packed_values_;
};

// The buffers of one head in the backward pass.
struct HeadGradients {
  Matrix<float> y;
  Matrix<float> upstream;
  const SoftmaxRow* softmax;
  AttentionGradients to;
};

// With p = softmax(s) and y = p v:  dv = p' dy,  ds = p (dy v' - rowsum(dy y)),  dq = ds k,  dk =
// ds' q.
class BackwardPart {
 public:
  BackwardPart(const AttentionShape& shape, const GemmBlocks<float>& blocks,
               const ScoreLoops& loops, Room& room)
      : shape_(shape),
        blocks_(blocks),
        loops_(loops),
        block_keys_(EvenLength(shape.keys, kBackwardKeys, 16)),
        block_queries_(EvenLength(shape.queries, kMaxTileQueries, 1)),
        p_(room.Take(block_queries_, TileRowStep(block_keys_))),
        ds_(room.Take(block_queries_, TileRowStep(block_keys_))),
        key_columns_(room.Take(shape.depth, block_keys_)),
        value_columns_(room.Take(shape.value_depth, block_keys_)),
        key_rows_(room.Take(block_keys_, shape.depth)),
        query_rows_(room.Take(block_queries_, std::max(shape.depth, shape.value_depth))) {}

  // Takes every `parts`th block of keys, which shares out a causal triangle evenly.
  void Run(const Head& head, const HeadGradients& at, int64_t part, int64_t parts) const {
    RunBlocks(blocks_.multiply, head, at, part, parts);
    if (HidesKeys(shape_) && !GaveFiniteResults(at.to, part, parts)) {
      RunBlocks(WeighWithoutZeros, head, at, part, parts);
    }
  }

 private:
  bool GaveFiniteResults(const AttentionGradients& to, int64_t part, int64_t parts) const {
    const auto finite = [&](const float* data, const HeadSteps& steps, Interval rows,
                            int64_t width) {
      const int64_t step = steps.matrix.row;
      return data == nullptr ||
             loops_.all_finite(data + rows.begin * step, step, rows.size(), width);
    };
    for (int64_t block = part; block * block_keys_ < shape_.keys; block += parts) {
      const Interval keys = Piece(shape_.keys, block_keys_, block);
      if (!finite(to.dk, shape_.dk, keys, shape_.depth) ||
          !finite(to.dv, shape_.dv, keys, shape_.value_depth)) {
        return false;
      }
    }
    return finite(to.dq, shape_.dq, {0, shape_.queries}, shape_.depth);
  }

  void RunBlocks(Weigh weigh, const Head& head, const HeadGradients& at, int64_t part,
                 int64_t parts) const {
    const int64_t first_key = part * block_keys_;
    ZeroRows(at.to.dq, shape_.dq.matrix.row, 0, FirstQuery(first_key), shape_.depth);
    for (int64_t key = first_key; key < shape_.keys; key += parts * block_keys_) {
      const int64_t keys = std::min(block_keys_, shape_.keys - key);
      if (shape_.causal && at.to.d_mask != nullptr) {
        ZeroRows(at.to.d_mask + key, shape_.keys, 0, shape_.queries, keys);
      }
      if (FirstQuery(key) < shape_.queries) {
        RunBlock(weigh, head, at, key, keys, key > first_key);
      } else {
        ZeroRows(at.to.dk, shape_.dk.matrix.row, key, key + keys, shape_.depth);
        ZeroRows(at.to.dv, shape_.dv.matrix.row, key, key + keys, shape_.value_depth);
      }
    }
  }

  int64_t FirstQuery(int64_t key) const {
    return shape_.causal ? std::min(key, shape_.queries) : 0;
  }

  void RowSums(const Matrix<float>& dy, const Matrix<float>& y, int64_t rows, float* sums) const {
    for (int64_t i = 0; i < rows; ++i) {
      if (dy.steps.column == 1 && y.steps.column == 1) {
        // A head's rows are short and far apart, and nothing has read y since the forward pass.
        for (int64_t j = 0; j < shape_.value_depth; j += 16)
          __builtin_prefetch(y.From(i + 8, j).data);
        blocks_.dots(dy.From(i, 0), y.From(i, 0), sums + i, {1, 1}, 1, 1, shape_.value_depth,
                     false);
        continue;
      }
      sums[i] = 0;
      for (int64_t j = 0; j < shape_.value_depth; ++j)
        sums[i] += *dy.From(i, j).data * *y.From(i, j).data;
    }
  }

  void RunBlock(Weigh weigh, const Head& head, const HeadGradients& at, int64_t key, int64_t keys,
                bool adds_to_dq) const {
    const int64_t depth = shape_.depth;
    const int64_t value_depth = shape_.value_depth;
    const int64_t step = TileRowStep(block_keys_);
    const Matrix<float> k = head.k().From(key, 0);
    const bool dots = ScoresAreDots(shape_);
    const Panels<float> key_columns =
        dots ? Panels<float>{} : blocks_.pack(k.Transposed(), depth, keys, key_columns_);
    const Panels<float> key_rows = blocks_.pack(k, keys, depth, key_rows_);
    const Panels<float> value_columns =
        blocks_.pack(head.v().From(key, 0).Transposed(), value_depth, keys, value_columns_);
    for (int64_t query = FirstQuery(key); query < shape_.queries; query += block_queries_) {
      const int64_t count = std::min(block_queries_, shape_.queries - query);
      const Matrix<float> q = head.q().From(query, 0);
      const Matrix<float> dy = at.upstream.From(query, 0);
      // to [keys, width] gains tile' right.
      const auto add_transposed = [&](const float* tile, const Matrix<float>& right, int64_t width,
                                      float* to, int64_t to_step) {
        if (to == nullptr) return;
        weigh({tile, {1, step}}, blocks_.pack(right, count, width, query_rows_), to + key * to_step,
              to_step, keys, width, count, query > FirstQuery(key));
      };
      if (dots) {
        blocks_.dots(q, k, p_, {step, 1}, count, keys, depth, false);
      } else {
        blocks_.multiply(q, key_columns, p_, step, count, keys, depth, false);
      }
      blocks_.multiply(dy, value_columns, ds_, step, count, keys, value_depth, false);
      float deltas[kMaxTileQueries];
      RowSums(dy, at.y.From(query, 0), count, deltas);
      loops_.differentiate(
          head.Tile(p_, step, query, count, key, keys), at.softmax + query, deltas, ds_,
          at.to.d_mask == nullptr ? nullptr : at.to.d_mask + query * shape_.keys + key,
          shape_.keys);
      add_transposed(p_, dy, value_depth, at.to.dv, shape_.dv.matrix.row);
      add_transposed(ds_, q, depth, at.to.dk, shape_.dk.matrix.row);
      if (at.to.dq == nullptr) continue;
      const int64_t dq_step = shape_.dq.matrix.row;
      weigh({ds_, {step, 1}}, key_rows, at.to.dq + query * dq_step, dq_step, count, depth, keys,
            adds_to_dq);
    }
  }

  const AttentionShape& shape_;
  const GemmBlocks<float>& blocks_;
  const ScoreLoops& loops_;
  int64_t block_keys_;
  int64_t block_queries_;
  float* p_;
  float* ds_;
  float* key_columns_;
  float* value_columns_;
  float* key_rows_;
  float* query_rows_;
};

// How many of `count` equal pieces of work make one part for the threads.
int64_t Grain(int64_t count, const AttentionShape& shape, bool backward) {
  const double flops =
      primitives::AttentionFlops(ElementCount(shape.heads) * shape.queries, shape.keys, shape.depth,
                                 shape.value_depth, backward);
  const auto pieces = static_cast<double>(count);
  return static_cast<int64_t>(std::clamp(kMinPartFlops * pieces / flops, 1.0, pieces));
}

}  // namespace

Attention::Attention(AttentionShape shape)
    : shape_(std::move(shape)), blocks_(&FindGemmBlocks<float>()), loops_(&FindScoreLoops()) {}

int64_t Attention::KeyParts(int64_t head_count, int64_t queries, int64_t keys) {
  if (queries < kMaxTileQueries) return 1;
  // Never more than there are blocks.
  return std::clamp<int64_t>(kEnoughParts / head_count, 1,
                             DivideRoundingUp(keys, 2 * kBackwardKeys));
}

int64_t Attention::thread_scratch_bytes(bool backward) const {
  Room room(nullptr);
  if (backward) {
    const BackwardPart part(shape_, *blocks_, *loops_, room);
  } else {
    const ForwardPart part(shape_, *blocks_, *loops_, room);
  }
  return room.used_bytes();
}

void Attention::Forward(const AttentionOperands& operands, float* y, SoftmaxRow* softmax,
                        const Workers& workers) const {
  const int64_t heads = ElementCount(shape_.heads);
  const int64_t queries = shape_.queries;
  const int64_t limit = heads >= kEnoughParts ? kMaxPartQueries : kMaxPartQueries / 4;
  const int64_t part_queries = EvenLength(queries, limit, blocks_->tile_rows);
  const int64_t parts = DivideRoundingUp(queries, part_queries);
  workers.ForRanges(heads * parts, Grain(heads * parts, shape_, /*backward=*/false),
                    [&](int64_t begin, int64_t end, std::byte* scratch) {
                      Room room(scratch);
                      const ForwardPart part(shape_, *blocks_, *loops_, room);
                      for (int64_t index = begin; index < end; ++index) {
                        const Head head(shape_, operands, index / parts);
                        const int64_t query = index % parts * part_queries;
                        part.Run(head, query, std::min(queries, query + part_queries),
                                 y + head.Offset(shape_.y),
                                 softmax == nullptr ? nullptr : softmax + head.index() * queries);
                      }
                    });
}

void Attention::Backward(const AttentionOperands& operands, const float* y,
                         const SoftmaxRow* softmax, const float* upstream,
                         const AttentionGradients& gradients, const Workers& workers) const {
  const int64_t heads = ElementCount(shape_.heads);
  const int64_t queries = shape_.queries;
  const int64_t parts = KeyParts(heads, queries, shape_.keys);
  const auto moved = [](float* data, int64_t offset) {
    return data == nullptr ? nullptr : data + offset;
  };
  workers.ForRanges(heads * parts, Grain(heads * parts, shape_, /*backward=*/true),
                    [&](int64_t begin, int64_t end, std::byte* scratch) {
                      Room room(scratch);
                      const BackwardPart part(shape_, *blocks_, *loops_, room);
                      for (int64_t index = begin; index < end; ++index) {
                        const Head head(shape_, operands, index / parts);
                        const int64_t partial = index % parts * heads * queries * shape_.depth;
                        const HeadGradients at = {
                            head.Of(y, shape_.y),
                            head.Of(upstream, shape_.upstream),
                            softmax + head.index() * queries,
                            {moved(gradients.dq, partial + head.Offset(shape_.dq)),
                             moved(gradients.dk, head.Offset(shape_.dk)),
                             moved(gradients.dv, head.Offset(shape_.dv)),
                             moved(gradients.d_mask, head.index() * queries * shape_.keys)}};
                        part.Run(head, at, index % parts, parts);
                      }
                    });
}

}  // namespace flatgrad::kernels
