// The matrix product.
#pragma once

#include <algorithm>

#include "ops/primitives/primitive.h"
#include "ops/primitives/strides.h"

namespace flatgrad::primitives {

inline IntSpan BatchOf(IntSpan matrices) { return matrices.first(matrices.size() - 2); }

// a [..., m, k] times b [..., k, n], whose leading axes broadcast. Integers wrap.
struct Product {
  const char* name() const { return "matmul"; }

  Types Infer(TypeSpan inputs) const {
    Shape shape = *BroadcastShapes(BatchOf(inputs[0].shape), BatchOf(inputs[1].shape));
    shape.insert(shape.end(), {inputs[0].shape.end()[-2], inputs[1].shape.back()});
    return {{inputs[0].dtype, shape}};
  }

  double Flops(TypeSpan inputs) const {
    return 2 * static_cast<double>(Infer(inputs)[0].size()) *
           static_cast<double>(inputs[0].shape.back());
  }

  // Signed and unsigned integers wrap to the same bits.
  void Reference(const Arrays& arrays) const {
    const DType dtype = arrays.output_types[0].dtype;
    if (IsFloat(dtype)) return VisitFloat(dtype, [&]<typename T>(T) { Multiply<T>(arrays); });
    if (SizeOf(dtype) == 1) return Multiply<uint8_t>(arrays);
    if (SizeOf(dtype) == 2) return Multiply<uint16_t>(arrays);
    SizeOf(dtype) == 4 ? Multiply<uint32_t>(arrays) : Multiply<uint64_t>(arrays);
  }

  template <typename T>
  static void Multiply(const Arrays& arrays) {
    constexpr int64_t kColumns = 128;  // Are summed side by side.
    const Shape& shape = arrays.output_types[0].shape;
    const int64_t m = shape.end()[-2];
    const int64_t n = shape.back();
    const int64_t k = arrays.input_types[0].shape.back();
    const auto matrix_of = [&](int operand, int64_t matrix) {
      return ops::BroadcastSource(BatchOf(arrays.input_types[operand].shape), BatchOf(shape),
                                  matrix);
    };
    for (int64_t row = 0, rows = ElementCount(shape) / n; row < rows; ++row) {
      const T* a = arrays.input<T>(0) + (matrix_of(0, row / m) * m + row % m) * k;
      const T* b = arrays.input<T>(1) + matrix_of(1, row / m) * k * n;
      for (int64_t first = 0; first < n; first += kColumns) {
        const int64_t count = std::min(kColumns, n - first);
        Wrapping<T, double> sums[kColumns];
        std::fill_n(sums, count, 0);
        for (int64_t i = 0; i < k; ++i) {
          const Wrapping<T, double> left = a[i];
          for (int64_t j = 0; j < count; ++j) sums[j] += left * b[i * n + first + j];
        }
        std::copy_n(sums, count, arrays.output<T>(0) + row * n + first);
      }
    }
  }
};

}  // namespace flatgrad::primitives
