// Copies a right operand into the panels that gemm_block.h describes.

#if defined(FLATGRAD_OPS_KERNELS_GEMM_PACK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_OPS_KERNELS_GEMM_PACK_INL_H_
#undef FLATGRAD_OPS_KERNELS_GEMM_PACK_INL_H_
#else
#define FLATGRAD_OPS_KERNELS_GEMM_PACK_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/kernels/gemm_block.h"
#include "backends/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

template <typename T>
inline constexpr int kLineElements = kAlignmentBytes / sizeof(T);

// Copies or adds exactly `count` elements, in ever narrower vectors. Masked stores are slow on AMD
// and missing on NEON.
template <bool kAdd, typename T, int kLanes = kLanesOf<T>>
HWY_INLINE void MoveExactly(const T* from, T* to, int64_t count) {
  const hn::CappedTag<T, kLanes> d;
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += kLanes) {
    const auto value = hn::LoadU(d, from);
    hn::StoreU(kAdd ? hn::Add(value, hn::LoadU(d, to)) : value, d, to);
    if constexpr (kLanes < kLanesOf<T>) {
      if constexpr (kLanes > 1) {
        MoveExactly<kAdd, T, kLanes / 2>(from + kLanes, to + kLanes, count - kLanes);
      }
      return;
    }
  }
  if constexpr (kLanes > 1) MoveExactly<kAdd, T, kLanes / 2>(from, to, count);
}

// The same for the rows of a tile, which lie a panel apart.
template <typename T>
HWY_INLINE void MoveRows(const T* from, int64_t rows, int64_t columns, T* to, int64_t row_step,
                         bool add) {
  for (int64_t r = 0; r < rows; ++r, from += kPanelColumns<T>, to += row_step) {
    add ? MoveExactly<true>(from, to, columns) : MoveExactly<false>(from, to, columns);
  }
}

// Whole panels of a matrix with adjacent columns. A few rows at a time: reads run along the rows,
// and each panel gets several cache lines in a row.
template <typename T>
void PackStoredPanels(const Matrix<T>& b, int64_t depth, int64_t panels, T* packed) {
  constexpr int kRowsAtOnce = 4;
  constexpr int kColumns = kPanelColumns<T>;
  const hn::ScalableTag<T> d;
  const int64_t step = b.steps.row;
  for (int64_t first = 0; first < depth; first += kRowsAtOnce) {
    const int64_t rows = std::min<int64_t>(kRowsAtOnce, depth - first);
    for (int64_t panel = 0; panel < panels; ++panel) {
      const T* from = b.data + first * step + panel * kColumns;
      T* to = packed + (panel * depth + first) * kColumns;
      for (int64_t row = 0; row < rows; ++row, from += step, to += kColumns) {
        FLATGRAD_UNROLL
        for (int j = 0; j < kColumns; j += kLanesOf<T>) {
          if (j % kLineElements<T> == 0) __builtin_prefetch(from + 2 * kRowsAtOnce * step + j);
          hn::StoreU(hn::LoadU(d, from + j), d, to + j);
        }
      }
    }
  }
}

template <typename T>
void PackStoredEdge(const Matrix<T>& b, int64_t depth, int64_t columns, T* packed) {
  const hn::ScalableTag<T> d;
  const int64_t width = RoundUp(columns, kLanesOf<T>);
  const T* from = b.data;
  const int64_t step = b.steps.row;
  for (int64_t k = 0; k < depth; ++k, from += step, packed += width) {
    hn::StoreU(hn::Zero(d), d, packed + width - kLanesOf<T>);
    MoveExactly<false>(from, packed, columns);
  }
}

#if HWY_TARGET != HWY_SCALAR

// Block i of the result is the 16 bytes at columns[i * elements in a block] + k.
template <class D, typename T>
HWY_INLINE hn::Vec<D> LoadBlocks(D d, const T* const* columns, int64_t k) {
  if constexpr (hn::MaxLanes(D()) * sizeof(T) == 16) {
    return hn::LoadU(d, columns[0] + k);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, hn::LoadU(half, columns[16 / sizeof(T)] + k),
                       hn::LoadU(half, columns[0] + k));
  }
}

// Writes 16 bytes of depth from each of a vector's worth of columns, as rows `width` apart. The
// loads do the moves between blocks, which leaves only cheap shuffles within them.
template <class D, typename T>
HWY_INLINE void TransposeBlocks(D d, const T* const* columns, int64_t k, T* to, int64_t width) {
  const auto v0 = LoadBlocks(d, columns, k);
  const auto v1 = LoadBlocks(d, columns + 1, k);
  if constexpr (sizeof(T) == 8) {
    hn::StoreU(hn::InterleaveLower(d, v0, v1), d, to);
    hn::StoreU(hn::InterleaveUpper(d, v0, v1), d, to + width);
  } else {
    const hn::Repartition<double, D> pairs;
    const auto v2 = LoadBlocks(d, columns + 2, k);
    const auto v3 = LoadBlocks(d, columns + 3, k);
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, v0, v1));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, v2, v3));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, v0, v1));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, v2, v3));
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23)), d, to);
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23)), d, to + width);
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23)), d, to + 2 * width);
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23)), d, to + 3 * width);
  }
}

#endif

// One panel, `width` wide, of a matrix with any steps. The padding repeats the last column.
template <typename T>
void PackAnyPanel(const Matrix<T>& b, int64_t depth, int64_t columns, int64_t width, T* packed) {
  // At most 8 columns at once: 4 KiB apart, more would evict each other from the L1 cache.
  using D = hn::CappedTag<T, 32 / sizeof(T)>;
  constexpr int kGroup = hn::MaxLanes(D());
  const Steps steps = b.steps;
  for (int64_t first = 0; first < width; first += kGroup) {
    const T* from[kGroup];
    FLATGRAD_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      from[j] = b.data + std::min(first + j, columns - 1) * steps.column;
    }
    T* to = packed + first;
    int64_t k = 0;
#if HWY_TARGET != HWY_SCALAR
    if (steps.row == 1) {
      constexpr int kBlock = 16 / sizeof(T);
      for (; k + kBlock <= depth; k += kBlock) {
        if (k % kLineElements<T> == 0) {
          FLATGRAD_UNROLL
          for (int j = 0; j < kGroup; ++j) {
            __builtin_prefetch(from[j] + kGroup * steps.column + k, 0, 2);
          }
        }
        TransposeBlocks(D(), from, k, to + k * width, width);
      }
    }
#endif
    for (; k < depth; ++k) {
      FLATGRAD_UNROLL
      for (int j = 0; j < kGroup; ++j) to[k * width + j] = from[j][k * steps.row];
    }
  }
}

template <typename T>
Panels<T> Pack(const Matrix<T>& b, int64_t depth, int64_t columns, T* packed) {
  constexpr int kColumns = kPanelColumns<T>;
  const int64_t whole = columns / kColumns * kColumns;
  const int64_t edge_width = RoundUp(columns - whole, kLanesOf<T>);
  T* edge = packed + whole * depth;
  if (b.steps.column == 1) {
    if (whole > 0) PackStoredPanels(b, depth, whole / kColumns, packed);
    if (edge_width > 0) PackStoredEdge(b.From(0, whole), depth, columns - whole, edge);
  } else {
    for (int64_t j = 0; j < whole; j += kColumns) {
      PackAnyPanel(b.From(0, j), depth, kColumns, kColumns, packed + j * depth);
    }
    if (edge_width > 0) PackAnyPanel(b.From(0, whole), depth, columns - whole, edge_width, edge);
  }
  return {packed, kColumns, depth * kColumns, edge, edge_width};
}

template <typename T>
Panels<T> PackEdge(const Matrix<T>& b, int64_t depth, int64_t columns, T* packed) {
  constexpr int kColumns = kPanelColumns<T>;
  const int64_t whole = columns / kColumns * kColumns;
  if (columns % kLanesOf<T> == 0) {
    return {b.data, b.steps.row, kColumns, b.data + whole, b.steps.row};
  }
  PackStoredEdge(b.From(0, whole), depth, columns - whole, packed);
  return {b.data, b.steps.row, kColumns, packed, RoundUp(columns - whole, kLanesOf<T>)};
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
