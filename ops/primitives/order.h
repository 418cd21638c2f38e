// Sorting and searching. Lines are as in lines.h, and may have any dtype.
#pragma once

#include <algorithm>
#include <numeric>

#include "ops/primitives/lines.h"

namespace flatgrad::primitives {

// An order of numbers in which NaN is the largest. It has no branch for a search to mispredict.
template <typename T>
bool IsBelow(T a, T b) {
  return static_cast<bool>((a < b) | ((a == a) & (b != b)));
}

// The same for two elements of the first input.
inline bool IsBelow(const Arrays& arrays, int64_t a, int64_t b) {
  const DType dtype = arrays.input_types[0].dtype;
  if (dtype == kInt64) return arrays.input<int64_t>(0)[a] < arrays.input<int64_t>(0)[b];
  if (dtype == kUInt64) return arrays.input<uint64_t>(0)[a] < arrays.input<uint64_t>(0)[b];
  return IsBelow(arrays.Get(0, a), arrays.Get(0, b));
}

// The positions up to `count`, sorted. Where neither of two precedes, the earlier comes first.
Ints StableOrder(int64_t count, const auto& precedes) {
  Ints order = Iota(count);
  std::ranges::sort(order,
                    [&](int64_t i, int64_t j) { return i < j ? !precedes(j, i) : precedes(i, j); });
  return order;
}

// x -> the int64 position of each line's first or last largest or smallest element. A NaN is both.
struct FindExtreme {
  bool largest;
  bool last;

  const char* name() const { return "find_extreme"; }
  Attrs Parameters() const { return {{"largest", largest}, {"last", last}}; }
  Types Infer(TypeSpan inputs) const { return {{kInt64, WithSize(inputs[0].shape, 2, 1)}}; }

  void Reference(const Arrays& arrays) const {
    const Lines lines = Lines::Of(arrays.input_types[0]);
    const auto is_nan = [&](int64_t at) { return arrays.Get(0, at) != arrays.Get(0, at); };
    for (int64_t line = 0; line < lines.outer * lines.inner; ++line) {
      const auto beats = [&](int64_t i, int64_t j) {
        const int64_t a = lines.At(line, i, lines.size);
        const int64_t b = lines.At(line, j, lines.size);
        return largest || is_nan(a) || is_nan(b) ? IsBelow(arrays, b, a) : IsBelow(arrays, a, b);
      };
      int64_t& best = arrays.output<int64_t>(0)[line] = 0;
      for (int64_t i = 1; i < lines.size; ++i) {
        if (last ? !beats(best, i) : beats(i, best)) best = i;
      }
    }
  }
};

// x -> the int64 positions of each line's `count` largest or smallest elements, in order. Of equal
// elements the earlier comes first.
struct Rank {
  int64_t count;
  bool largest;

  const char* name() const { return "rank"; }
  Attrs Parameters() const { return {{"count", count}, {"largest", largest}}; }
  double Flops(TypeSpan inputs) const { return 32 * static_cast<double>(inputs[0].size()); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, WithSize(inputs[0].shape, 2, count)}}; }

  void Reference(const Arrays& arrays) const {
    const Lines lines = Lines::Of(arrays.input_types[0]);
    for (int64_t line = 0; line < lines.outer * lines.inner; ++line) {
      const Ints order = StableOrder(lines.size, [&](int64_t i, int64_t j) {
        return IsBelow(arrays, lines.At(line, largest ? j : i, lines.size),
                       lines.At(line, largest ? i : j, lines.size));
      });
      for (int64_t i = 0; i < count; ++i)
        arrays.output<int64_t>(0)[lines.At(line, i, count)] = order[i];
    }
  }
};

// Ascending rows [batch, size], x [batch, count] -> in int64, how many of its row each element of x
// is not below. Both are float32, float64, int64 or uint64.
struct Bisect {
  const char* name() const { return "bisect"; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(inputs[1].size()); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, inputs[1].shape}}; }

  void Reference(const Arrays& arrays) const {
    const int64_t size = arrays.input_types[0].shape[1];
    const TensorType& x = arrays.input_types[1];
    VisitWide(x.dtype, [&]<typename T>(T) {
      for (int64_t i = 0, count = x.size(); i < count; ++i) {
        const T* row = arrays.input<T>(0) + i / x.shape[1] * size;
        arrays.output<int64_t>(0)[i] =
            std::upper_bound(row, row + size, arrays.input<T>(1)[i], IsBelow<T>) - row;
      }
    });
  }
};

// A matrix of float64 or int64 -> the int64 order of its rows, as in a dictionary. Equal rows keep
// theirs.
struct OrderRows {
  const char* name() const { return "order_rows"; }
  double Flops(TypeSpan inputs) const { return 256 * static_cast<double>(inputs[0].shape[0]); }
  Types Infer(TypeSpan inputs) const { return {{kInt64, {inputs[0].shape[0]}}}; }

  void Reference(const Arrays& arrays) const {
    const TensorType& type = arrays.input_types[0];
    const absl::Span<int64_t> order(arrays.output<int64_t>(0), type.shape[0]);
    std::iota(order.begin(), order.end(), 0);
    const auto sort = [&, width = type.shape[1]](const auto* rows) {
      std::ranges::sort(order, [&](int64_t i, int64_t j) {
        for (int64_t column = 0; column < width; ++column) {
          const auto a = rows[i * width + column];
          const auto b = rows[j * width + column];
          if (IsBelow(a, b) || IsBelow(b, a)) return IsBelow(a, b);
        }
        return i < j;
      });
    };
    IsFloat(type.dtype) ? sort(arrays.input<double>(0)) : sort(arrays.input<int64_t>(0));
  }
};

}  // namespace flatgrad::primitives
