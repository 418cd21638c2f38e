// What attention's passes share: a head's operands, a thread's scratch, and the products of tiles.
//
// Forward and Backward give each query a column of their tiles. A softmax then never crosses the
// lanes of a vector, and keys and values are the left operands of products, which need no packing.
// So a tile of queries is a whole piece of work, and costs nothing to start.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "backends/cpu/kernels/attention.h"
#include "backends/cpu/kernels/attention_scores.h"
#include "backends/cpu/kernels/pieces.h"

namespace flatgrad::kernels {

// The most keys in a tile of scores, which at 24 KiB stays in the L1 cache between its products.
inline constexpr int64_t kBlockKeys = 96;

// Hands out aligned pieces of scratch, or with none only adds up their sizes.
class Room {
 public:
  explicit Room(std::byte* scratch) : scratch_(reinterpret_cast<float*>(scratch)) {}

  float* Take(int64_t elements) {
    return Offset(scratch_, std::exchange(used_, used_ + RoundUp(elements, 16)));
  }
  float* TakeTile(int64_t rows) { return Take(rows * kTileWidth); }
  int64_t used_bytes() const { return used_ * int64_t{sizeof(float)}; }

 private:
  float* scratch_;
  int64_t used_ = 0;
};

// The bytes that a `Part` takes from its Room.
template <typename Part>
int64_t ScratchOf(const AttentionShape& shape, const AttentionLoops& loops) {
  Room room(nullptr);
  const Part part(shape, loops, room);
  return room.used_bytes();
}

// Finds one head's matrix in each operand.
struct Head {
  const AttentionShape& shape;
  const AttentionOperands& operands;
  int64_t index;

  int64_t Start(const HeadSteps& steps) const;
  template <typename T>
  Matrix<T> Of(const T* data, const HeadSteps& steps) const {
    return {data == nullptr ? nullptr : data + Start(steps), steps.matrix};
  }
  AttentionGradients Of(const AttentionGradients& all) const;
  Matrix<float> q() const { return Of(operands.q, shape.q); }
  Matrix<float> k() const { return Of(operands.k, shape.k); }
  Matrix<float> v() const { return Of(operands.v, shape.v); }
};

// The queries of each tile. It depends on nothing but the shape, since a tile's mask decides the
// order of its sums.
Cut QueryTiles(const AttentionShape& shape);

// From a query's largest score and the sum of its terms. A shift that is NaN outshines no key
// (attention_mask.h), so that the NaN reaches all their gradients.
inline SoftmaxRow FinishedSoftmax(const AttentionShape& shape, float max, float sum) {
  if (sum > 0) return {max, 1 / sum};
  return sum == 0 && shape.zero_if_blind ? SoftmaxRow{0, 0} : SoftmaxRow{NAN, NAN};
}

// How many of `count` equal pieces of a pass make one part for the threads.
int64_t Grain(int64_t count, const AttentionShape& shape, bool backward);
// The same for a few queries, whose time goes into reading so many `matrices` of keys and values.
int64_t FewGrain(int64_t count, int64_t matrices, const AttentionShape& shape);

template <typename T>
void CopyMatrix(const AttentionLoops& loops, T* to, Steps to_steps, const Matrix<T>& from,
                int64_t rows, int64_t columns) {
  (sizeof(T) == 1 ? loops.copy_bytes : loops.copy_floats)(
      reinterpret_cast<std::byte*>(to), to_steps, reinterpret_cast<const std::byte*>(from.data),
      from.steps, rows, columns);
}

// A head's rows are short and far apart, where no hardware foresees them. So products fetch those
// that are needed next.
inline void Fetch(const Matrix<float>& x, Interval rows, int64_t columns, Errands& errands) {
  if (x.data == nullptr || x.steps.column != 1) return;
  errands.Add(FootprintOf(x.From(rows.begin, 0).data, columns, x.steps.row), rows.size());
}

void ZeroRows(float* matrix, int64_t row_step, Interval rows, int64_t columns);
// In one head's dk and dv.
void ZeroKeysOutside(Interval needed, Interval all, const AttentionShape& shape,
                     const AttentionGradients& to);

inline constexpr Steps kTileSteps = {kTileWidth, 1};
inline constexpr Steps kTransposedTileSteps = {1, kTileWidth};

// A left operand [rows, depth], and perhaps its pairs.
struct Left {
  Matrix<float> plain;
  Matrix<float> pairs = {};

  Left From(int64_t row, int64_t depth) const {
    return {plain.From(row, depth), pairs.data == nullptr ? pairs : pairs.From(row, depth / 2)};
  }
};

// The keys and values as left operands. If those are to be rounded, that is done first, once for
// all of a group's tiles.
class KeysAndValues {
 public:
  enum Form : uint8_t { kKeys, kValuesTransposed, kKeysTransposed, kValues };

  // `forms` must outlive this.
  KeysAndValues(const AttentionShape& shape, const AttentionLoops& loops,
                absl::Span<const Form> forms, std::byte* scratch = nullptr);

  int64_t scratch_bytes() const { return groups_ * group_bytes_; }
  void Round(const AttentionOperands& operands, const Workers& workers) const;
  Left Of(const Head& head, Form form) const;

 private:
  struct Rounded {
    Matrix<float> pairs[4];  // For each form.
  };

  const AttentionShape& shape_;
  const AttentionLoops& loops_;
  absl::Span<const Form> forms_;
  std::byte* scratch_;  // For each group, a Rounded and then what it points to.
  int64_t groups_;
  int64_t group_bytes_ = 0;
  int64_t start_bytes_[4] = {};  // Of each form, within a group.
};

// Moves matrices into and out of tiles and multiplies them, in float32 or rounded to bfloat16.
class Tiles {
 public:
  // A right operand [depth, columns], ready for many products.
  struct Right {
    Matrix<float> plain;
    Panels<float> panels;
    int64_t depth;
    int64_t columns;
  };
  // The operand that has zeros for hidden keys, if the other is not finite. Those zeros are left
  // out of the product, since 0 times an infinity is NaN. That is many times slower.
  enum class Zeros : uint8_t { kMultiplied, kOnTheLeft, kOnTheRight };

  Tiles(const AttentionLoops& loops, Room& room);

  // Makes the `count` rows of x [count, depth] the columns of a tile, padded with zeros.
  void Load(const Matrix<float>& x, int64_t count, int64_t depth, float* tile) const;
  void Store(const float* tile, int64_t count, int64_t depth, float* to, int64_t row_step) const;
  void Scale(float* tile, float factor, int64_t rows, int64_t columns) const;
  bool IsFinite(const Matrix<float>& x, int64_t rows, int64_t columns) const;

  // `room` holds RoomFor(depth) elements.
  Right FromTile(const float* tile, int64_t depth, int64_t columns, float* room) const;
  int64_t RoomFor(int64_t depth) const {
    return loops_.pairs == nullptr ? 0 : PairsIn(depth) * kTileWidth;
  }
  // Of a matrix with adjacent columns, for a few rows, and never rounded. `room` holds a panel.
  Right InPlace(const Matrix<float>& b, int64_t depth, int64_t columns, float* room) const {
    return {b, loops_.blocks->pack_edge(b, depth, columns, room), depth, columns};
  }
  // Of any matrix. `room` holds its PackedElements.
  Right Pack(const Matrix<float>& b, int64_t depth, int64_t columns, float* room) const;

  // An `a` that has no pairs is at most a tile of kBlockKeys.
  void Multiply(const Left& a, const Right& b, float* c, int64_t c_row_step, int64_t rows,
                bool accumulate, Zeros zeros = Zeros::kMultiplied,
                Errands* errands = nullptr) const;

 private:
  const AttentionLoops& loops_;
  float* left_;  // For a left operand that is rounded or copied.
};

}  // namespace flatgrad::kernels
