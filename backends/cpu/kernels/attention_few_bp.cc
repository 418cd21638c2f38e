// The backward pass of a few queries, which are the rows of its tiles. attention_bp.cc has the
// formulas.
#include <algorithm>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_mask.h"
#include "base/refusal.h"

namespace flatgrad::kernels {
namespace {

constexpr int64_t kRows = Attention::kFewQueries;

class FewBackwardPart {
 public:
  FewBackwardPart(const AttentionShape& shape, const AttentionLoops& loops, Room& room)
      : shape_(shape),
        loops_(loops),
        tiles_(loops, room),
        q_(room.Take(shape.queries * shape.depth)),
        dy_(room.Take(shape.queries * shape.value_depth)),
        p_(room.TakeTile(kRows)),
        ds_(room.TakeTile(kRows)),
        edge_(room.Take(kTileWidth * loops.blocks->panel_columns)),
        masks_(Mask::TakeRoom(room, kRows)) {}

  // All but `head` are that head's own.
  void Run(const Head& head, const Matrix<float>& y, const SoftmaxRow* softmax,
           const Matrix<float>& upstream, const AttentionGradients& to) const {
    const int64_t rows = shape_.queries;
    const int64_t depth = shape_.depth;
    const int64_t width = shape_.value_depth;
    CopyMatrix(loops_, q_, {depth, 1}, head.q(), rows, depth);
    const float scale = shape_.scale;
    for (int64_t i = 0; i < rows * depth; ++i) q_[i] *= scale;
    CopyMatrix(loops_, dy_, {width, 1}, upstream, rows, width);
    float deltas[kRows];
    loops_.scores->dot_rows({dy_, {width, 1}}, y, rows, width, deltas);

    const Mask mask(head, loops_, {0, rows});
    const Interval needed = mask.Unhidden({0, shape_.keys});
    ZeroKeysOutside(needed, {0, shape_.keys}, shape_, to);
    ZeroRows(to.d_bias, shape_.keys, {0, rows}, shape_.keys);
    if (needed.size() == 0) ZeroRows(to.dq, shape_.dq.matrix.row, {0, rows}, depth);
    for (int64_t key = needed.begin; key < needed.end; key += kTileWidth) {
      const Interval keys = {key, std::min(needed.end, key + kTileWidth)};
      const Matrix<float> k = head.k().From(key, 0);
      loops_.scores->dot_keys(q_, rows, k, keys.size(), depth, p_, {});
      loops_.scores->dot_keys(dy_, rows, head.v().From(key, 0), keys.size(), width, ds_, {});
      const uint8_t* seen = mask.Apply(p_, kTileSteps, keys, masks_);
      loops_.scores->differentiate_rows(p_, ds_, rows, keys.size(), softmax, deltas);
      AddBlock(keys, k, seen, to, /*adds_to_dq=*/key > needed.begin);
    }
  }

 private:
  // From p_ and ds_, to which the masks have not yet been applied.
  void AddBlock(Interval keys, const Matrix<float>& k, const uint8_t* seen,
                const AttentionGradients& to, bool adds_to_dq) const {
    const int64_t rows = shape_.queries;
    const int64_t count = keys.size();
    const bool hides = seen != nullptr && !shape_.fill;
    if (hides) {
      loops_.scores->replace_unseen(p_, seen, 0, rows, count);
      loops_.scores->replace_unseen(ds_, seen, 0, rows, count);
    }
    if (to.d_bias != nullptr) {
      CopyMatrix(loops_, to.d_bias + keys.begin, {shape_.keys, 1}, {ds_, kTileSteps}, rows, count);
    }
    if (seen != nullptr && !hides) loops_.scores->replace_unseen(ds_, seen, 0, rows, count);

    const auto weigh = [&](const Matrix<float>& weights, int64_t height, const Matrix<float>& x,
                           int64_t terms, int64_t width, float* sums, int64_t step, bool adds) {
      if (sums == nullptr) return;
      const bool careful = hides && !tiles_.IsFinite(x, terms, width);
      tiles_.Multiply({weights}, tiles_.InPlace(x, terms, width, edge_), sums, step, height, adds,
                      careful ? Tiles::Zeros::kOnTheLeft : Tiles::Zeros::kMultiplied);
    };
    const auto to_keys = [&](const float* tile, const float* x, int64_t width, float* sums,
                             int64_t step) {
      weigh({tile, kTransposedTileSteps}, count, {x, {width, 1}}, rows, width,
            Offset(sums, keys.begin * step), step, false);
    };
    to_keys(p_, dy_, shape_.value_depth, to.dv, shape_.dv.matrix.row);
    to_keys(ds_, q_, shape_.depth, to.dk, shape_.dk.matrix.row);
    tiles_.Scale(ds_, shape_.scale, rows, count);
    weigh({ds_, kTileSteps}, rows, k, count, shape_.depth, to.dq, shape_.dq.matrix.row, adds_to_dq);
  }

  const AttentionShape& shape_;
  const AttentionLoops& loops_;
  Tiles tiles_;
  float* q_;  // Dense rows, scaled.
  float* dy_;
  float* p_;
  float* ds_;
  float* edge_;
  float* masks_;
};

}  // namespace

Needs Attention::BackwardFewNeeds() const {
  return {.thread_scratch_bytes = ScratchOf<FewBackwardPart>(shape_, loops_), .splits = true};
}

void Attention::BackwardFew(const AttentionOperands& operands, const float* y,
                            const SoftmaxRow* softmax, const float* upstream,
                            const AttentionGradients& gradients, const Workers& workers) const {
  FLATGRAD_CHECK(shape_.queries <= kFewQueries && loops_.pairs == nullptr);
  const int64_t heads = ElementCount(shape_.heads);
  const auto run = [&](int64_t begin, int64_t end, std::byte* own) {
    Room room(own);
    const FewBackwardPart part(shape_, loops_, room);
    for (int64_t index = begin; index < end; ++index) {
      const Head head = {shape_, operands, index};
      part.Run(head, head.Of(y, shape_.y), softmax + index * shape_.queries,
               head.Of(upstream, shape_.upstream), head.Of(gradients));
    }
  };
  workers.ForRanges(heads, FewGrain(heads, heads, shape_), run);
}

}  // namespace flatgrad::kernels
