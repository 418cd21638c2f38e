// Running sums and products along lines (lines.h).
#pragma once

#include "ops/primitives/lines.h"

namespace flatgrad::primitives {

enum class ScanOp : uint8_t {
  kSum,      // y[i] = y[i - 1] + x[i].
  kProduct,  // y[i] = y[i - 1] * x[i].
  kAffine,   // y[i] = y[i - 1] * factors[i] + x[i].
};

// x, [factors] -> y, of float32, float64, int64 or uint64. It starts from y[0] = x[0], or from the
// other end. Floats run in float64, so the error does not grow along the line, and integers wrap.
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

}  // namespace flatgrad::primitives
