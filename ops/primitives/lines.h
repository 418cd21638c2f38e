// Work along axis 2 of an array [batch, outer, size, inner] of float32, float64, int64 or uint64.
#pragma once

#include <algorithm>
#include <numeric>

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

struct Lines {
  static Lines Of(const TensorType& x) {
    return {x.dtype, x.shape[0] * x.shape[1], x.shape[2], x.shape[3]};
  }

  // Where element i of a line lies, if lines are `length` long.
  int64_t At(int64_t line, int64_t i, int64_t length) const {
    return (line / inner * length + i) * inner + line % inner;
  }

  DType dtype;
  int64_t outer;
  int64_t size;
  int64_t inner;
};

enum class ScanOp : uint8_t {
  kSum,      // y[i] = y[i - 1] + x[i].
  kProduct,  // y[i] = y[i - 1] * x[i].
  kAffine,   // y[i] = y[i - 1] * factors[i] + x[i].
};

// x, [factors] -> y. It starts from y[0] = x[0], or from the other end. Floats run in float64, so
// the error does not grow along the line, and integers wrap.
struct Scan {
  ScanOp op;
  bool reverse;

  const char* name() const { return "scan"; }
  Attrs Parameters() const { return {{"op", static_cast<int>(op)}, {"reverse", reverse}}; }
  Types Infer(TypeSpan inputs) const { return {inputs[0]}; }

  void Reference(const Arrays& arrays) const {
    const Lines lines = Lines::Of(arrays.input_types[0]);
    VisitWide(lines.dtype, [&]<typename T>(T) {
      for (int64_t line = 0; line < lines.outer * lines.inner; ++line) {
        Wrapping<T, double> y = 0;
        for (int64_t i = 0; i < lines.size; ++i) {
          const int64_t at = lines.At(line, reverse ? lines.size - 1 - i : i, lines.size);
          const T x = arrays.input<T>(0)[at];
          if (op == ScanOp::kAffine) y *= arrays.input<T>(1)[at];
          y = i == 0 ? x : op == ScanOp::kProduct ? y * x : y + x;
          arrays.output<T>(0)[at] = static_cast<T>(y);
        }
      }
    });
  }
};

// An order of numbers in which NaN is the largest.
template <typename T>
bool IsBelow(T a, T b) {
  return a < b || (a == a && b != b);
}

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
      Ints order = Iota(lines.size);
      std::ranges::sort(order, [&](int64_t i, int64_t j) {
        bool first = i < j;
        VisitWide(lines.dtype, [&]<typename T>(T) {
          const T a = arrays.input<T>(0)[lines.At(line, i, lines.size)];
          const T b = arrays.input<T>(0)[lines.At(line, j, lines.size)];
          if (IsBelow(a, b) || IsBelow(b, a)) first = IsBelow(b, a) == largest;
        });
        return first;
      });
      for (int64_t i = 0; i < count; ++i)
        arrays.output<int64_t>(0)[lines.At(line, i, count)] = order[i];
    }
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

// Row r holds the entries from starts[r] up to starts[r + 1].
struct SparseMatrix {
  std::vector<int64_t> starts = {0};
  std::vector<int64_t> columns;
  std::vector<double> weights;

  int64_t rows() const { return static_cast<int64_t>(starts.size()) - 1; }
};

// x -> each line of floats multiplied by a matrix
struct Resample {
  SparseMatrix matrix;

  const char* name() const { return "resample"; }
  Attrs Parameters() const {
    return {{"starts", Ints(matrix.starts.begin(), matrix.starts.end())},
            {"columns", Ints(matrix.columns.begin(), matrix.columns.end())},
            {"weights", matrix.weights}};
  }
  Types Infer(TypeSpan inputs) const {
    return {{inputs[0].dtype, WithSize(inputs[0].shape, 2, matrix.rows())}};
  }

  void Reference(const Arrays& arrays) const {
    const Lines lines = Lines::Of(arrays.input_types[0]);
    VisitFloat(lines.dtype, [&]<typename T>(T) {
      for (int64_t line = 0; line < lines.outer * lines.inner; ++line) {
        for (int64_t row = 0; row < matrix.rows(); ++row) {
          T sum = 0;
          for (int64_t entry = matrix.starts[row]; entry < matrix.starts[row + 1]; ++entry) {
            sum += static_cast<T>(matrix.weights[entry]) *
                   arrays.input<T>(0)[lines.At(line, matrix.columns[entry], lines.size)];
          }
          arrays.output<T>(0)[lines.At(line, row, matrix.rows())] = sum;
        }
      }
    });
  }
};

}  // namespace flatgrad::primitives
