// Turns a function of one vector or one element into an ElementLoop.

#if defined(FLATGRAD_ELEMENT_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef FLATGRAD_ELEMENT_LOOPS_INL_H_
#undef FLATGRAD_ELEMENT_LOOPS_INL_H_
#else
#define FLATGRAD_ELEMENT_LOOPS_INL_H_
#endif

#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/element_tables.h"
#include "backends/cpu/kernels/lanes-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace flatgrad::kernels::HWY_NAMESPACE {

template <typename T>
using Tag = hn::ScalableTag<T>;
template <typename T>
using Vector = hn::Vec<Tag<T>>;

// Calls kRow(columns, out, operands...) for each row. The tiles are copies, so that a store cannot
// change them.
template <auto kRow, typename Out, typename... In, typename... Tiles>
HWY_INLINE void WalkRows(void (* /*types*/)(int64_t, Out*, const In*...), int64_t rows,
                         int64_t columns, Tile out, Tiles... in) {
  do {
    kRow(columns, RowOf<Out>(out, 0), RowOf<const In>(in, 0)...);
    out.data += out.row_bytes;
    ((in.data += in.row_bytes), ...);
  } while (--rows > 0);
}

template <typename Result, typename... Parameters>
constexpr int ParameterCount(Result (* /*function*/)(Parameters...)) {
  return sizeof...(Parameters);
}

template <auto kRow>
HWY_INLINE void RunRows(const Tile& out, const Tile& a, [[maybe_unused]] const Tile& b,
                        [[maybe_unused]] const Tile& c, int64_t rows, int64_t columns) {
  constexpr int kArity = ParameterCount(kRow) - 2;
  if constexpr (kArity == 1) {
    WalkRows<kRow>(kRow, rows, columns, out, a);
  } else if constexpr (kArity == 2) {
    WalkRows<kRow>(kRow, rows, columns, out, a, b);
  } else {
    WalkRows<kRow>(kRow, rows, columns, out, a, b, c);
  }
}

// The loop of a function `void Row(int64_t columns, Out* out, const In*... operands)`.
template <auto kRow>
HWY_NOINLINE void RowLoop(const Tile& out, const Tile& a, const Tile& b, const Tile& c,
                          int64_t rows, int64_t columns) {
  RunRows<kRow>(out, a, b, c, rows, columns);
}

// The same with narrow rows as straight code, for ops so cheap that the inner loop's branches would
// cost as much as its work.
template <auto kRow>
void CheapRowLoop(const Tile& out, const Tile& a, const Tile& b, const Tile& c, int64_t rows,
                  int64_t columns) {
  if (HWY_LIKELY(columns == 64)) return RunRows<kRow>(out, a, b, c, rows, 64);
  if (columns == 32) return RunRows<kRow>(out, a, b, c, rows, 32);
  if (columns == 16) return RunRows<kRow>(out, a, b, c, rows, 16);
  RowLoop<kRow>(out, a, b, c, rows, columns);
}

// All results of a step come before its stores, which might alias the operands and so would keep
// the compiler from interleaving the vectors. A row of float32 may end in part of a vector.
template <int kUnroll, typename Function, typename T, typename... In>
HWY_INLINE void MapRow(const Function& function, int64_t columns, T* out, const In*... in) {
  const Tag<T> d;
  constexpr int64_t kLanes = kLanesOf<T>;
  int64_t i = 0;
  if constexpr (kUnroll > 1 && kLanes > 1) {
    for (; i + kUnroll * kLanes <= columns; i += kUnroll * kLanes) {
      Vector<T> results[kUnroll];
#pragma GCC unroll 4
      for (int k = 0; k < kUnroll; ++k) {
        results[k] = function(d, hn::LoadU(d, in + i + k * kLanes)...);
      }
#pragma GCC unroll 4
      for (int k = 0; k < kUnroll; ++k) hn::StoreU(results[k], d, out + i + k * kLanes);
    }
  }
#pragma GCC unroll 1
  for (; i < columns; i += kLanes) {
    const int64_t count = std::is_same_v<T, float> && kLanes > 1 ? columns - i : kLanes;
    const Vector<T> result = function(d, LoadUpTo(Tag<In>(), in + i, count)...);
    if (count < kLanes) return StoreByHalves(result, d, out + i, count);
    hn::StoreU(result, d, out + i);
  }
}

template <auto kFunction>
struct Calling {
  template <typename... Arguments>
  HWY_INLINE auto operator()(Arguments... arguments) const {
    return kFunction(arguments...);
  }
};

template <auto kFunction, int kUnroll, typename T, typename... In>
HWY_INLINE void VectorRow(int64_t columns, T* out, const In*... in) {
  MapRow<kUnroll>(Calling<kFunction>(), columns, out, in...);
}

template <auto kFunction, int kUnroll, typename T, typename... In>
constexpr ElementLoop VectorLoopWithTypes() {
  constexpr auto kRow = VectorRow<kFunction, kUnroll, T, In...>;
  if constexpr (kUnroll > 1 && sizeof(T) == 4 && kLanesOf<T> >= 8) {
    return CheapRowLoop<kRow>;
  } else {
    return RowLoop<kRow>;
  }
}

// The loop of a function `Vector<T> F(Tag<T>, Vector<T>... operands)`. Unrolling helps cheap ones
// only.
template <typename T, auto kFunction, int kUnroll = 4>
constexpr ElementLoop VectorLoop() {
  constexpr int kArity = ParameterCount(kFunction) - 1;
  if constexpr (kArity == 1) {
    return VectorLoopWithTypes<kFunction, kUnroll, T, T>();
  } else if constexpr (kArity == 2) {
    return VectorLoopWithTypes<kFunction, kUnroll, T, T, T>();
  } else {
    return VectorLoopWithTypes<kFunction, kUnroll, T, T, T, T>();
  }
}

template <auto kFunction, typename Out, typename... In>
HWY_INLINE void PlainRow(int64_t columns, Out* out, const In*... in) {
  // The mask changes nothing, but tells the compiler which tails it need not write. Only a row
  // of float32 may have any width.
  constexpr bool kAnyWidth = std::is_same_v<Out, float> && (std::is_same_v<In, float> && ...);
  const int64_t count = kAnyWidth ? columns : columns & -kLanesOf<float>;
#if HWY_COMPILER_GCC_ACTUAL
#pragma GCC ivdep  // `out` is an operand itself, or apart from them all.
#endif
  for (int64_t i = 0; i < count; ++i) out[i] = kFunction(in[i]...);
}

template <auto kFunction, typename Out, typename... In>
constexpr ElementLoop PlainLoopWithTypes(Out (* /*types*/)(In...)) {
  return RowLoop<PlainRow<kFunction, Out, In...>>;
}

// The loop of a function `Out F(In... operands)`, left for the compiler to vectorise.
template <auto kFunction>
constexpr ElementLoop PlainLoop() {
  return PlainLoopWithTypes<kFunction>(kFunction);
}

}  // namespace flatgrad::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
