// Weights that are quantised in blocks, as floats. A back end may take this, or its transpose, as a
// product's operand, and then never stores the floats.
#pragma once

#include "ops/primitives/primitive.h"

namespace flatgrad::primitives {

// (codes uint8 [lines, bytes], scales, zero points) -> (code - zero point) * scale [lines, length].
// A line's bytes hold its codes from their lowest bits up. Scales and zero points are [lines,
// blocks], with one for each `block` codes.
struct Unblock {
  int64_t bits;  // 2, 4 or 8.
  int64_t block;
  int64_t length;

  const char* name() const { return "unblock"; }
  Attrs Parameters() const { return {{"bits", bits}, {"block", block}, {"length", length}}; }
  Types Infer(TypeSpan inputs) const { return {{inputs[1].dtype, {inputs[0].shape[0], length}}}; }

  void Reference(const Arrays& arrays) const {
    VisitFloat(arrays.output_types[0].dtype, [&]<typename T>(T) { Decode<T>(arrays); });
  }

  template <typename T>
  void Decode(const Arrays& arrays) const {
    const int64_t bytes = arrays.input_types[0].shape[1];
    const int64_t blocks = arrays.input_types[1].shape[1];
    auto* next = arrays.output<T>(0);
    for (int64_t line = 0; line < arrays.input_types[0].shape[0]; ++line) {
      const uint8_t* codes = arrays.input<uint8_t>(0) + line * bytes;
      for (int64_t i = 0; i < length; ++i) {
        const int code = codes[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
        const int64_t factor = line * blocks + i / block;
        *next++ = (static_cast<T>(code) - arrays.input<T>(2)[factor]) * arrays.input<T>(1)[factor];
      }
    }
  }
};

}  // namespace flatgrad::primitives
