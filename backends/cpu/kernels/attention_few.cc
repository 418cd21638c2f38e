// Attention of a few queries, as in one step of a language model. That is bound by memory, so the
// queries of a group's heads meet each block of keys together, as the rows of a tile. If groups are
// few, the keys are cut into spans for the threads, and a second pass joins the spans' softmaxes.
#include <algorithm>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_mask.h"
#include "base/refusal.h"

namespace flatgrad::kernels {
namespace {

// Copying and multiplying take turns by so few keys that memory never rests, which gains a sixth.
constexpr int64_t kRunKeys = 4;
constexpr int64_t kEnoughParts = 128;     // For 64 threads.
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
        most_rows(std::min(kTileWidth, group * shape.queries)),
        slot(RoundUp(shape.value_depth + 2, 16)) {}

  int64_t group;
  int64_t groups;
  Cut bundles;        // The heads of a group whose queries fit in one tile.
  Cut spans;          // Of whole blocks. The last takes the other keys too.
  int64_t most_rows;  // Of a bundle.
  int64_t slot;       // Elements for one query and span: its weighted values, its max and its sum.
};

class FewPart {
 public:
  FewPart(const AttentionShape& shape, const AttentionLoops& loops, Room& room)
      : shape_(shape),
        loops_(loops),
        cut_(shape),
        tiles_(loops, room),
        q_(room.Take(cut_.most_rows * shape.depth)),
        scores_(room.TakeTile(kTileWidth)),
        edge_(room.Take(kTileWidth * loops.blocks->panel_columns)),
        masks_(Mask::TakeRoom(room, Attention::kFewQueries)),
        own_slots_(room.Take(cut_.most_rows * cut_.slot)) {}

  float* own_slots() const { return own_slots_; }  // Enough if there is one span.

  // Fills the `slots` of one span for the queries of some `heads` of a group.
  void Run(const AttentionOperands& operands, Interval heads, Interval span,
           const AttentionCache& cache, float* slots) const {
    const int64_t width = shape_.value_depth;
    Bundle bundle = {operands, heads, heads.size() * shape_.queries, slots};
    const Interval unhidden = LoadQueries(bundle, span);
    const Head head = {shape_, operands, heads.begin};
    for (int64_t key = span.begin, end = 0; key < span.end; key = end) {
      const bool past = key < shape_.past;
      end = std::min({key + kTileWidth, span.end, past ? shape_.past : shape_.keys});
      const int64_t row = past ? key : key - shape_.past;
      const auto k = (past ? head.Of(operands.past_k, shape_.past_k) : head.k()).From(row, 0);
      const auto v = (past ? head.Of(operands.past_v, shape_.past_v) : head.v()).From(row, 0);
      const Interval keys = {std::max(key, unhidden.begin), std::min(end, unhidden.end)};
      CopyAndMultiply(k, v, {key, end}, keys, cache, bundle.rows);
      if (keys.size() > 0) AddBlock(keys, v.From(keys.begin - key, 0), bundle);
    }
    if (!bundle.started) ZeroRows(slots, slot_step(), {0, bundle.rows}, width);
    for (int64_t i = 0; i < bundle.rows; ++i) {
      slots[i * slot_step() + width] = bundle.softmax.max[i];
      slots[i * slot_step() + width + 1] = bundle.softmax.sum[i];
    }
  }

  // One query's result from its slots. The spans' maxima are the scores of a softmax of their own.
  SoftmaxRow Join(const float* slots, float* y) const {
    const int64_t spans = cut_.spans.parts;
    const int64_t width = shape_.value_depth;
    if (spans == 1) {
      const SoftmaxRow row = FinishedSoftmax(shape_, slots[width], slots[width + 1]);
      for (int64_t j = 0; j < width; ++j) y[j] = slots[j] * row.factor;
      return row;
    }
    for (int64_t i = 0; i < spans; ++i) scores_[i] = slots[i * cut_.slot + width];
    RunningSoftmax softmax(1);
    loops_.scores->exponentiate_rows(scores_, 1, spans, softmax);
    float sum = 0;
    for (int64_t i = 0; i < spans; ++i) sum += scores_[i] * slots[i * cut_.slot + width + 1];
    const SoftmaxRow row = FinishedSoftmax(shape_, softmax.max[0], sum);
    for (int64_t i = 0; i < spans; ++i) scores_[i] *= row.factor;
    tiles_.Multiply({{scores_, kTileSteps}},
                    tiles_.InPlace({slots, {cut_.slot, 1}}, spans, width, edge_), y, 0, 1, false);
    return row;
  }

 private:
  struct Bundle {
    const AttentionOperands& operands;
    Interval heads;
    int64_t rows;
    float* slots;
    RunningSoftmax softmax{rows};
    bool started = false;  // Whether the slots hold anything.
  };

  int64_t slot_step() const { return cut_.spans.parts * cut_.slot; }
  Mask MaskOf(const Head& head) const { return {head, loops_, {0, shape_.queries}}; }

  // Returns the keys of the span that any of them may see.
  Interval LoadQueries(const Bundle& bundle, Interval span) const {
    const int64_t depth = shape_.depth;
    Interval unhidden = {span.end, span.begin};
    for (int64_t i = 0; i < bundle.heads.size(); ++i) {
      const Head head = {shape_, bundle.operands, bundle.heads.begin + i};
      CopyMatrix(loops_, q_ + i * shape_.queries * depth, {depth, 1}, head.q(), shape_.queries,
                 depth);
      const Interval own = MaskOf(head).Unhidden(span);
      if (own.size() == 0) continue;
      unhidden = {std::min(unhidden.begin, own.begin), std::max(unhidden.end, own.end)};
    }
    const float scale = shape_.scale;
    for (int64_t i = 0; i < bundle.rows * depth; ++i) q_[i] *= scale;
    return unhidden;
  }

  // Copies a `block`, where k and v start, and puts in scores_ the products of the `needed` keys.
  void CopyAndMultiply(const Matrix<float>& k, const Matrix<float>& v, Interval block,
                       Interval needed, const AttentionCache& cache, int64_t rows) const {
    const int64_t length = cache.k != nullptr || cache.v != nullptr ? kRunKeys : kTileWidth;
    for (int64_t first = block.begin; first < block.end; first += length) {
      const int64_t count = std::min(length, block.end - first);
      const auto copy = [&](float* to, const Matrix<float>& from, int64_t width) {
        if (to == nullptr) return;
        loops_.scores->stream(to + first * width, from.From(first - block.begin, 0), count, width);
      };
      copy(cache.k, k, shape_.depth);
      copy(cache.v, v, shape_.value_depth);
      const Interval run = {std::max(first, needed.begin), std::min(first + count, needed.end)};
      if (run.size() <= 0) continue;
      // The values are read by columns, which no hardware foresees.
      const int64_t row = run.begin - block.begin;
      const Footprint values = FootprintOf(v.From(row, 0).data, shape_.value_depth, v.steps.row);
      loops_.scores->dot_keys(q_, rows, k.From(row, 0), run.size(), shape_.depth,
                              scores_ + run.begin - needed.begin,
                              cache.v == nullptr ? values : Footprint{});
    }
  }

  // From the products in scores_.
  void AddBlock(Interval keys, const Matrix<float>& v, Bundle& bundle) const {
    const int64_t count = keys.size();
    const int64_t width = shape_.value_depth;
    bool hides = false;
    for (int64_t i = 0; i < bundle.heads.size(); ++i) {
      const Mask mask = MaskOf({shape_, bundle.operands, bundle.heads.begin + i});
      float* own = scores_ + i * shape_.queries * kTileWidth;
      hides |= mask.Apply(own, kTileSteps, keys, masks_) != nullptr;
    }
    loops_.scores->exponentiate_rows(scores_, bundle.rows, count, bundle.softmax);
    for (int64_t i = 0; bundle.started && i < bundle.rows; ++i) {
      const float decay = bundle.softmax.decay[i];
      float* sums = bundle.slots + i * slot_step();
      for (int64_t j = 0; decay != 1 && j < width; ++j) sums[j] *= decay;
    }
    const bool careful = hides && !shape_.fill && !tiles_.IsFinite(v, count, width);
    tiles_.Multiply({{scores_, kTileSteps}}, tiles_.InPlace(v, count, width, edge_), bundle.slots,
                    slot_step(), bundle.rows, std::exchange(bundle.started, true),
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
  float* own_slots_;
};

}  // namespace

Needs Attention::ForwardFewNeeds() const {
  const FewCut cut(shape_);
  const int64_t slots = ElementCount(shape_.heads) * shape_.queries * cut.spans.parts;
  return {.scratch_bytes = cut.spans.parts > 1 ? slots * cut.slot * int64_t{sizeof(float)} : 0,
          .thread_scratch_bytes = ScratchOf<FewPart>(shape_, loops_),
          .splits = true,
          .outputs = 1};
}

void Attention::ForwardFew(const AttentionOperands& operands, float* y, SoftmaxRow* softmax,
                           const AttentionCache& cache, std::byte* scratch,
                           const Workers& workers) const {
  FLATGRAD_CHECK(shape_.queries <= kFewQueries && loops_.pairs == nullptr);
  const FewCut cut(shape_);
  const int64_t queries = shape_.queries;
  const int64_t spans = cut.spans.parts;
  const int64_t query_step = spans * cut.slot;
  // `slots` start at the first of the heads.
  const auto join = [&](const FewPart& part, Interval heads, const float* slots) {
    for (int64_t head = heads.begin; head < heads.end; ++head) {
      float* result = y + Head{shape_, operands, head}.Start(shape_.y);
      for (int64_t i = 0; i < queries; ++i, slots += query_step) {
        const SoftmaxRow row = part.Join(slots, result + i * shape_.y.matrix.row);
        if (softmax != nullptr) softmax[head * queries + i] = row;
      }
    }
  };
  auto* shared = reinterpret_cast<float*>(scratch);
  const auto attend = [&](int64_t begin, int64_t end, std::byte* own) {
    Room room(own);
    const FewPart part(shape_, loops_, room);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t group = index / spans / cut.bundles.parts;
      const Interval bundle = cut.bundles.Part(index / spans % cut.bundles.parts);
      const Interval heads = {group * cut.group + bundle.begin, group * cut.group + bundle.end};
      const AttentionCache rows = {Offset(cache.k, group * shape_.keys * shape_.depth),
                                   Offset(cache.v, group * shape_.keys * shape_.value_depth)};
      Interval span = cut.spans.Part(index % spans);
      if (span.end == cut.spans.size) span.end = shape_.keys;
      float* slots = spans == 1
                         ? part.own_slots()
                         : shared + heads.begin * queries * query_step + index % spans * cut.slot;
      part.Run(operands, heads, span, bundle.begin == 0 ? rows : AttentionCache{}, slots);
      if (spans == 1) join(part, heads, slots);
    }
    if (shape_.past > 0) loops_.scores->end_streams();
  };
  const int64_t count = cut.groups * cut.bundles.parts * spans;
  workers.ForRanges(count, FewGrain(count, cut.groups, shape_), attend);
  if (spans == 1) return;
  workers.ForRanges(
      ElementCount(shape_.heads),
      DivideRoundingUp(kJoinedPerPart, queries * (spans + 4) * cut.slot),
      [&](int64_t begin, int64_t end, std::byte* own) {
        Room room(own);
        join(FewPart(shape_, loops_, room), {begin, end}, shared + begin * queries * query_step);
      });
}

}  // namespace flatgrad::kernels
