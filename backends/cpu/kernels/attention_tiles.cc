#include "backends/cpu/kernels/attention_tiles.h"

#include <algorithm>
#include <cmath>

#include "ops/primitives/attention.h"

namespace flatgrad::kernels {
namespace {

constexpr double kMinPartFlops = 250'000;   // About 2 us.
constexpr int64_t kMinPartElements = 8192;  // About 1 us.
// Rows that lie a multiple of so many elements apart crowd into a few sets of the caches. A
// transposed left operand is then copied, if several panels pass over it: a sixth faster on AVX2.
constexpr int64_t kCrowdedStep = 512;

void AddProductWithoutZeros(const Matrix<float>& a, const Tiles::Right& b, float* c,
                            int64_t c_row_step, int64_t rows, bool on_the_left) {
  const int64_t step = b.plain.steps.column;
  for (int64_t i = 0; i < rows; ++i, c += c_row_step) {
    for (int64_t k = 0; k < b.depth; ++k) {
      const float left = *a.From(i, k).data;
      if (on_the_left && left == 0) continue;
      const float* right = b.plain.From(k, 0).data;
      for (int64_t j = 0; j < b.columns; ++j) {
        c[j] += (on_the_left || right[j * step] != 0 ? left : 0) * right[j * step];
      }
    }
  }
}

bool IsOfKeys(KeysAndValues::Form form) {
  return form == KeysAndValues::kKeys || form == KeysAndValues::kKeysTransposed;
}

bool IsTransposed(KeysAndValues::Form form) {
  return form == KeysAndValues::kKeysTransposed || form == KeysAndValues::kValuesTransposed;
}

// Its rows and its depth.
std::pair<int64_t, int64_t> SizesOf(const AttentionShape& shape, KeysAndValues::Form form) {
  const int64_t width = IsOfKeys(form) ? shape.depth : shape.value_depth;
  return IsTransposed(form) ? std::pair(width, shape.keys) : std::pair(shape.keys, width);
}

Matrix<float> PlainOf(const Head& head, KeysAndValues::Form form) {
  const Matrix<float> x = IsOfKeys(form) ? head.k() : head.v();
  return IsTransposed(form) ? x.Transposed() : x;
}

}  // namespace

int64_t Head::Start(const HeadSteps& steps) const {
  int64_t start = 0;
  int64_t rest = index;
  for (size_t axis = shape.heads.size(); axis-- > 0;) {
    if (rest < shape.heads[axis]) return start + rest * steps.heads[axis];
    if (shape.heads[axis] == 1) continue;
    start += rest % shape.heads[axis] * steps.heads[axis];
    rest /= shape.heads[axis];
  }
  return start;
}

AttentionGradients Head::Of(const AttentionGradients& all) const {
  return {Offset(all.dq, Start(shape.dq)), Offset(all.dk, Start(shape.dk)),
          Offset(all.dv, Start(shape.dv)), Offset(all.d_bias, index * shape.queries * shape.keys)};
}

Cut QueryTiles(const AttentionShape& shape) {
  return {shape.queries, 16, DivideRoundingUp(shape.queries, kTileWidth)};
}

int64_t Grain(int64_t count, const AttentionShape& shape, bool backward) {
  const double flops =
      primitives::AttentionFlops(ElementCount(shape.heads) * shape.queries, shape.keys, shape.depth,
                                 shape.value_depth, backward);
  const auto pieces = static_cast<double>(count);
  return static_cast<int64_t>(std::clamp(kMinPartFlops * pieces / flops, 1.0, pieces));
}

int64_t FewGrain(int64_t count, int64_t matrices, const AttentionShape& shape) {
  const int64_t keys = DivideRoundingUp(matrices * shape.keys, count);
  return DivideRoundingUp(kMinPartElements, keys * (shape.depth + shape.value_depth));
}

void ZeroRows(float* matrix, int64_t row_step, Interval rows, int64_t columns) {
  for (int64_t row = rows.begin; matrix != nullptr && row < rows.end; ++row) {
    std::fill_n(matrix + row * row_step, columns, 0.0F);
  }
}

void ZeroKeysOutside(Interval needed, Interval all, const AttentionShape& shape,
                     const AttentionGradients& to) {
  for (const Interval idle : {Interval{all.begin, needed.begin}, Interval{needed.end, all.end}}) {
    ZeroRows(to.dk, shape.dk.matrix.row, idle, shape.depth);
    ZeroRows(to.dv, shape.dv.matrix.row, idle, shape.value_depth);
  }
}

KeysAndValues::KeysAndValues(const AttentionShape& shape, const AttentionLoops& loops,
                             absl::Span<const Form> forms, std::byte* scratch)
    : shape_(shape),
      loops_(loops),
      forms_(forms),
      scratch_(scratch),
      groups_(ElementCount(shape.heads) / shape.heads.back()) {
  if (loops.pairs == nullptr) return;
  group_bytes_ = RoundUp(sizeof(Rounded), kAlignmentBytes);
  for (const Form form : forms) {
    const auto [rows, depth] = SizesOf(shape, form);
    start_bytes_[form] = group_bytes_;
    group_bytes_ += PairBlocks::LeftElements(rows, depth) * int64_t{sizeof(float)};
  }
}

void KeysAndValues::Round(const AttentionOperands& operands, const Workers& workers) const {
  if (loops_.pairs == nullptr) return;
  workers.For(groups_ * std::ssize(forms_), [&](int64_t part, std::byte*) {
    const int64_t group = part / std::ssize(forms_);
    const Form form = forms_[part % std::ssize(forms_)];
    const auto [rows, depth] = SizesOf(shape_, form);
    std::byte* own = scratch_ + group * group_bytes_;
    reinterpret_cast<Rounded*>(own)->pairs[form] =
        loops_.pairs->round_left(PlainOf({shape_, operands, group * shape_.heads.back()}, form),
                                 rows, depth, reinterpret_cast<float*>(own + start_bytes_[form]));
  });
}

Left KeysAndValues::Of(const Head& head, Form form) const {
  if (loops_.pairs == nullptr) return {PlainOf(head, form)};
  const std::byte* own = scratch_ + head.index / shape_.heads.back() * group_bytes_;
  return {PlainOf(head, form), reinterpret_cast<const Rounded*>(own)->pairs[form]};
}

Tiles::Tiles(const AttentionLoops& loops, Room& room)
    : loops_(loops), left_(room.TakeTile(kBlockKeys)) {}

void Tiles::Load(const Matrix<float>& x, int64_t count, int64_t depth, float* tile) const {
  constexpr float kZero = 0;
  const int64_t lanes = loops_.blocks->lanes;
  if (count % lanes != 0) {
    CopyMatrix(loops_, tile + count / lanes * lanes, kTileSteps, {&kZero, {0, 0}}, depth, lanes);
  }
  CopyMatrix(loops_, tile, kTransposedTileSteps, x, count, depth);
}

void Tiles::Store(const float* tile, int64_t count, int64_t depth, float* to,
                  int64_t row_step) const {
  CopyMatrix(loops_, to, {row_step, 1}, {tile, kTransposedTileSteps}, count, depth);
}

void Tiles::Scale(float* tile, float factor, int64_t rows, int64_t columns) const {
  alignas(kAlignmentBytes) float factors[kTileWidth];
  std::ranges::fill(factors, factor);
  loops_.scores->scale_columns(tile, factors, rows, columns);
}

bool Tiles::IsFinite(const Matrix<float>& x, int64_t rows, int64_t columns) const {
  return std::isfinite(loops_.scores->extremes(x, rows, columns).Magnitude());
}

Tiles::Right Tiles::FromTile(const float* tile, int64_t depth, int64_t columns, float* room) const {
  const Matrix<float> plain = {tile, kTileSteps};
  columns = RoundUp(columns, loops_.blocks->lanes);
  if (loops_.pairs != nullptr) return Pack(plain, depth, columns, room);
  return InPlace(plain, depth, columns, nullptr);
}

Tiles::Right Tiles::Pack(const Matrix<float>& b, int64_t depth, int64_t columns,
                         float* room) const {
  const auto pack = loops_.pairs != nullptr ? loops_.pairs->pack : loops_.blocks->pack;
  return {b, pack(b, depth, columns, room), depth, columns};
}

void Tiles::Multiply(const Left& a, const Right& b, float* c, int64_t c_row_step, int64_t rows,
                     bool accumulate, Zeros zeros, Errands* errands) const {
  if (zeros != Zeros::kMultiplied) {
    if (!accumulate) ZeroRows(c, c_row_step, {0, rows}, b.columns);
    return AddProductWithoutZeros(a.plain, b, c, c_row_step, rows, zeros == Zeros::kOnTheLeft);
  }
  Panels<float> panels = b.panels;
  panels.errands = errands;
  const auto [row_step, depth_step] = a.plain.steps;
  if (loops_.pairs == nullptr && loops_.blocks->panel_columns < kTileWidth && row_step == 1 &&
      depth_step % kCrowdedStep == 0) {
    for (int64_t row = 0; row < rows; row += kTileWidth) {
      const int64_t count = std::min(kTileWidth, rows - row);
      CopyMatrix(loops_, left_, kTransposedTileSteps, a.plain.From(row, 0), count, b.depth);
      loops_.blocks->multiply({left_, kTransposedTileSteps}, panels, c + row * c_row_step,
                              c_row_step, count, b.columns, b.depth, accumulate);
    }
    return;
  }
  if (loops_.pairs == nullptr) {
    return loops_.blocks->multiply(a.plain, panels, c, c_row_step, rows, b.columns, b.depth,
                                   accumulate);
  }
  const Matrix<float> pairs =
      a.pairs.data != nullptr ? a.pairs : loops_.pairs->round_left(a.plain, rows, b.depth, left_);
  loops_.pairs->multiply(pairs, panels, c, c_row_step, rows, b.columns, PairsIn(b.depth),
                         accumulate);
}

}  // namespace flatgrad::kernels
