// Attention of a few queries over many keys, as in one step of a language model. That is bound by
// memory, so the queries of a group's heads meet each block of keys together, as the rows of a
// tile. The keys are cut into spans for the threads, and a second pass joins the spans' softmaxes.
#include <algorithm>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_mask.h"
#include "base/refusal.h"

namespace flatgrad::kernels {
namespace {

// Copying and multiplying take turns by so few keys that memory never rests, which gains a sixth.
constexpr int64_t kRunKeys = 4;
constexpr int64_t kEnoughParts = 256;     // For 64 threads.
constexpr int64_t kJoinedPerPart = 8192;  // Elements, about 2 us.

// How the work is cut. The spans follow from the shape alone, since they round differently.
struct FewCut {
  explicit FewCut(const AttentionShape& shape)
      : group(shape.heads.back()),
        groups(ElementCount(shape.heads) / group),
        bundles{group, 1, DivideRoundingUp(group, kTileWidth / shape.queries)},
        spans{shape.keys / kTileWidth * kTileWidth, kTileWidth,
              std::clamp<int64_t>(std::min(shape.keys / kTileWidth,
                                           DivideRoundingUp(kEnoughParts, groups * bundles.parts)),
                                  1, kTileWidth)},
        slot(RoundUp(shape.value_depth + 2, 16)) {}

  int64_t group;
  int64_t groups;
  Cut bundles;   // The heads of a group whose queries fit in one tile.
  Cut spans;     // Of whole blocks. The last takes the other keys too.
  int64_t slot;  // Elements for one query and span: its weighted values, its max and its sum.
};

class FewPart {
 public:
  FewPart(const AttentionShape& shape, const AttentionLoops& loops, Room& room)
      : shape_(shape),
        loops_(loops),
        cut_(shape),
        tiles_(loops, room),
        q_(room.Take(kTileWidth * shape.depth)),
        scores_(room.TakeTile(kTileWidth)),
        edge_(room.Take(kTileWidth * loops.blocks->panel_columns)),
        masks_(Mask::TakeRoom(room, Attention::kFewQueries)) {}

  // Fills the `slots` of one span for the queries of some `heads` of a group.
  void Run(const AttentionOperands& operands, Interval heads, Interval span,
           const AttentionCache& cache, float* slots) const {
    const int64_t depth = shape_.depth;
    const int64_t width = shape_.value_depth;
    const int64_t rows = heads.size() * shape_.queries;
    Interval unhidden = {span.end, span.begin};
    for (int64_t index = heads.begin; index < heads.end; ++index) {
      const Head head = {shape_, operands, index};
      CopyMatrix(loops_, q_ + (index - heads.begin) * shape_.queries * depth, {depth, 1}, head.q(),
                 shape_.queries, depth);
      const Interval own = MaskOf(head).Unhidden(span);
      if (own.size() == 0) continue;
      unhidden = {std::min(unhidden.begin, own.begin), std::max(unhidden.end, own.end)};
    }
    for (int64_t i = 0; i < rows * depth; ++i) q_[i] *= shape_.scale;
    ZeroRows(slots, slot_step(), {0, rows}, width);

    const Head head = {shape_, operands, heads.begin};
    RunningSoftmax softmax;
    for (int64_t key = span.begin, end = 0; key < span.end; key = end) {
      const bool past = key < shape_.past;
      end = std::min({key + kTileWidth, span.end, past ? shape_.past : shape_.keys});
      const int64_t row = past ? key : key - shape_.past;
      const auto k = (past ? head.Of(operands.past_k, shape_.past_k) : head.k()).From(row, 0);
      const auto v = (past ? head.Of(operands.past_v, shape_.past_v) : head.v()).From(row, 0);
      const Interval keys = {std::max(key, unhidden.begin), std::min(end, unhidden.end)};
      for (int64_t first = key; first < end; first += kRunKeys) {
        const int64_t count = std::min(kRunKeys, end - first);
        const ScoreLoops& loops = *loops_.scores;
        if (cache.k != nullptr)
          loops.stream(cache.k + first * depth, k.From(first - key, 0), count, depth);
        if (cache.v != nullptr)
          loops.stream(cache.v + first * width, v.From(first - key, 0), count, width);
        const Interval run = {std::max(first, keys.begin), std::min(first + count, keys.end)};
        if (run.size() <= 0) continue;
        loops_.blocks->dots({q_, {depth, 1}}, k.From(run.begin - key, 0),
                            scores_ + run.begin - keys.begin, kTileSteps, rows, run.size(), depth,
                            false);
      }
      if (keys.size() > 0)
        AddBlock(operands, heads, keys, v.From(keys.begin - key, 0), softmax, slots);
    }
    for (int64_t i = 0; i < rows; ++i) {
      slots[i * slot_step() + width] = softmax.max[i];
      slots[i * slot_step() + width + 1] = softmax.sum[i];
    }
  }

  // One query's result from its slots. The spans' maxima are the scores of a softmax of their own.
  void Join(const float* slots, float* y) const {
    const int64_t spans = cut_.spans.parts;
    const int64_t width = shape_.value_depth;
    for (int64_t i = 0; i < spans; ++i) scores_[i] = slots[i * cut_.slot + width];
    RunningSoftmax softmax;
    loops_.scores->exponentiate_rows(scores_, 1, spans, softmax);
    float sum = 0;
    for (int64_t i = 0; i < spans; ++i) sum += scores_[i] * slots[i * cut_.slot + width + 1];
    const float factor = FactorFor(shape_, sum);
    for (int64_t i = 0; i < spans; ++i) scores_[i] *= factor;
    Weigh({slots, {cut_.slot, 1}}, spans, y, 0, 1, false, Tiles::Zeros::kMultiplied);
  }

 private:
  int64_t slot_step() const { return cut_.spans.parts * cut_.slot; }
  Mask MaskOf(const Head& head) const { return {head, loops_, {0, shape_.queries}}; }

  void Weigh(const Matrix<float>& v, int64_t count, float* to, int64_t step, int64_t rows,
             bool accumulate, Tiles::Zeros zeros) const {
    const int64_t width = shape_.value_depth;
    tiles_.Multiply({{scores_, kTileSteps}},
                    {v, loops_.blocks->pack_edge(v, count, width, edge_), count, width}, to, step,
                    rows, accumulate, zeros);
  }

  // From the products in scores_.
  void AddBlock(const AttentionOperands& operands, Interval heads, Interval keys,
                const Matrix<float>& v, RunningSoftmax& softmax, float* slots) const {
    const int64_t count = keys.size();
    const int64_t width = shape_.value_depth;
    const int64_t rows = heads.size() * shape_.queries;
    bool hides = false;
    for (int64_t index = heads.begin; index < heads.end; ++index) {
      float* own = scores_ + (index - heads.begin) * shape_.queries * kTileWidth;
      hides |= MaskOf({shape_, operands, index}).Apply(own, kTileSteps, keys, masks_) != nullptr;
    }
    loops_.scores->exponentiate_rows(scores_, rows, count, softmax);
    for (int64_t i = 0; i < rows; ++i) {
      const float decay = softmax.decay[i];
      for (int64_t j = 0; decay != 1 && j < width; ++j) slots[i * slot_step() + j] *= decay;
    }
    const bool careful = hides && !shape_.fill && !tiles_.IsFinite(v, count, width);
    Weigh(v, count, slots, slot_step(), rows, true,
          careful ? Tiles::Zeros::kOnTheLeft : Tiles::Zeros::kMultiplied);
  }

  const AttentionShape& shape_;
  const AttentionLoops& loops_;
  const FewCut cut_;
  Tiles tiles_;
  float* q_;  // Dense rows, scaled.
  float* scores_;
  float* edge_;
  float* masks_;
};

}  // namespace

Needs Attention::ForwardFewNeeds() const {
  const FewCut cut(shape_);
  const int64_t slots = ElementCount(shape_.heads) * shape_.queries * cut.spans.parts;
  return {.scratch_bytes = slots * cut.slot * int64_t{sizeof(float)},
          .thread_scratch_bytes = ScratchOf<FewPart>(shape_, loops_),
          .splits = true,
          .outputs = 1};
}

void Attention::ForwardFew(const AttentionOperands& operands, float* y, const AttentionCache& cache,
                           std::byte* scratch, const Workers& workers) const {
  FLATGRAD_CHECK(shape_.queries <= kFewQueries && loops_.pairs == nullptr);
  const FewCut cut(shape_);
  const int64_t spans = cut.spans.parts;
  auto* slots = reinterpret_cast<float*>(scratch);
  const int64_t count = cut.groups * cut.bundles.parts * spans;
  const auto attend = [&](int64_t begin, int64_t end, std::byte* own) {
    Room room(own);
    const FewPart part(shape_, loops_, room);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t group = index / spans / cut.bundles.parts;
      const Interval bundle = cut.bundles.Part(index / spans % cut.bundles.parts);
      const int64_t head = group * cut.group + bundle.begin;
      const AttentionCache rows = {Offset(cache.k, group * shape_.keys * shape_.depth),
                                   Offset(cache.v, group * shape_.keys * shape_.value_depth)};
      Interval span = cut.spans.Part(index % spans);
      if (span.end == cut.spans.size) span.end = shape_.keys;
      part.Run(operands, {head, head + bundle.size()}, span,
               bundle.begin == 0 ? rows : AttentionCache{},
               slots + (head * shape_.queries * spans + index % spans) * cut.slot);
    }
    loops_.scores->end_streams();
  };
  workers.ForRanges(count, std::max<int64_t>(1, kTileWidth / shape_.keys), attend);

  const auto join = [&](int64_t begin, int64_t end, std::byte* own) {
    Room room(own);
    const FewPart part(shape_, loops_, room);
    for (int64_t row = begin; row < end; ++row) {
      const Head head = {shape_, operands, row / shape_.queries};
      part.Join(slots + row * spans * cut.slot,
                y + head.Start(shape_.y) + row % shape_.queries * shape_.y.matrix.row);
    }
  };
  workers.ForRanges(ElementCount(shape_.heads) * shape_.queries,
                    DivideRoundingUp(kJoinedPerPart, (spans + 4) * cut.slot), join);
}

}  // namespace flatgrad::kernels
